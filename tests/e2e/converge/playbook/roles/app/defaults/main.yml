word: rescued
