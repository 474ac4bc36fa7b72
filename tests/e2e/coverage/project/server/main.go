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
		if os.Remove("/run/ping") == nil {
			fmt.Println("pong") // pinged
		}
		time.Sleep(50 * time.Millisecond)
	}
}
