package main

import (
	"fmt"
	"os"
	"time"
)

func main() {
	if len(os.Args) > 1 {
		fmt.Println(os.Args[1]) // said
		return
	}
	for {
		// The test goes on once the file is gone, so the line has to be counted before that.
		if _, err := os.Stat("/run/ping"); err == nil {
			os.Remove("/run/ping") // pinged
		}
		time.Sleep(50 * time.Millisecond)
	}
}
