package main

import (
	"os"
	"os/exec"
)

// Windows has no process groups to signal. The console itself sends Ctrl-C to the command, and on a loss the
// command alone is killed, at once.

var passedOn = []os.Signal{os.Interrupt}

func isolate(*exec.Cmd) (restore func()) { return func() {} }

func signalGroup(cmd *exec.Cmd, sig os.Signal) {
	if sig == os.Kill {
		_ = cmd.Process.Kill() // It fails if the command has ended.
	}
}

func terminateGroup(cmd *exec.Cmd) { signalGroup(cmd, os.Kill) }
