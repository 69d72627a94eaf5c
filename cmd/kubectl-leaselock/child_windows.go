package main

import (
	"cmp"
	"context"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
)

// Windows has no process groups to signal. The console itself sends Ctrl-C to the command, and on a loss the
// command alone is killed, at once.

func catchSignals(caught chan<- os.Signal) { signal.Notify(caught, os.Interrupt, syscall.SIGTERM) }

func passInterruptOn() {}

// becomeCommand runs the command, and returns its exit code as an error.
func becomeCommand(c command) error {
	ended, err := supervision{}.supervise(context.Background(), c)
	return cmp.Or(err, error(exit{code: ended.code}))
}

func (supervision) supervise(held context.Context, c command) (outcome, error) {
	cmd := exec.CommandContext(held, c.path)
	cmd.Args, cmd.Env = c.args, c.env
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		return outcome{}, cannotRun(err)
	}
	return outcome{code: cmd.ProcessState.ExitCode()}, nil
}
