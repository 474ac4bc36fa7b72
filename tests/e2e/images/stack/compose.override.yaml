services:
  cache:
    environment: { COLOUR: blue }
