//go:build unix && !linux

package main

import (
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"
)

// dieWithParent can do nothing here: only Linux ties a process's life to its parent's.
func dieWithParent(*syscall.SysProcAttr) {}

// groupLives reports whether any process of a group is left.
func groupLives(group int) bool { return syscall.Kill(-group, 0) == nil }

// stopSelf stops this process, and returns once it has been continued. It does nothing in the group that leads its
// session, which has no shell to continue it.
func stopSelf(syscall.Signal) {
	group, _ := unix.Getpgid(0) // Neither can fail for this process.
	if session, _ := unix.Getsid(0); session == group {
		return
	}
	continued := make(chan os.Signal, 1)
	signal.Notify(continued, syscall.SIGCONT)
	defer signal.Stop(continued)
	_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
	<-continued
}
