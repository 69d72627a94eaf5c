//go:build unix

package main

import (
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"
)

var passedOn = []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2}

// isolate has cmd start in a process group of its own. If this process has the terminal, that group gets it
// until restore is called, since a command in the background is stopped when it reads from there.
func isolate(cmd *exec.Cmd) (restore func()) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	dieWithParent(cmd.SysProcAttr)
	own, _ := unix.Getpgid(0) // It cannot fail for this process.
	if foreground, err := unix.IoctlGetInt(syscall.Stdin, unix.TIOCGPGRP); err != nil || foreground != own {
		return func() {}
	}
	cmd.SysProcAttr.Foreground, cmd.SysProcAttr.Ctty = true, syscall.Stdin
	return func() {
		signal.Ignore(syscall.SIGTTOU)
		_ = unix.IoctlSetPointerInt(syscall.Stdin, unix.TIOCSPGRP, own) // The terminal may have gone.
	}
}

func signalGroup(cmd *exec.Cmd, sig os.Signal) {
	_ = syscall.Kill(-cmd.Process.Pid, syscall.Signal(number(sig))) // It fails if they have all ended.
}

func terminateGroup(cmd *exec.Cmd) { signalGroup(cmd, syscall.SIGTERM) }
