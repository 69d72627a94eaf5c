package main

import (
	"bytes"
	"errors"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// dieWithParent has the kernel kill the command if this process is killed, and so can no longer renew the lock.
func dieWithParent(attr *syscall.SysProcAttr) { attr.Pdeathsig = syscall.SIGKILL }

// groupLives reports whether any process of a group is left. Zombies do not count: in a container, nothing may
// ever reap them.
func groupLives(group int) bool {
	if errors.Is(syscall.Kill(-group, 0), syscall.ESRCH) {
		return false
	}
	files, _ := filepath.Glob("/proc/[0-9]*/stat") // The pattern is valid.
	zombies := 0
	for _, file := range files {
		text, _ := os.ReadFile(file) // The process may have gone.
		// After the name in brackets come the state, the parent and the group.
		fields := strings.Fields(string(text[bytes.LastIndexByte(text, ')')+1:]))
		if len(fields) > 2 && fields[2] == strconv.Itoa(group) {
			if fields[0] != "Z" {
				return true
			}
			zombies++
		}
	}
	return zombies == 0 // Then what is left cannot be seen from here.
}

// stopSelf has sig do to this process what it would if it were not caught, and returns when that is over. The
// caller must be locked to its thread, and catch sig anew.
func stopSelf(sig syscall.Signal) {
	signal.Ignore(sig)
	// Package signal cannot bring back the default action. On every architecture, a sigaction of zeros is that.
	const sigsetSize = 8
	var byDefault [8]uint64
	//nolint:gosec // The kernel only reads it.
	_, _, errno := syscall.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(sig), uintptr(unsafe.Pointer(&byDefault)), 0,
		sigsetSize, 0, 0)
	if errno != 0 {
		sig = syscall.SIGSTOP
	}
	_ = syscall.Tgkill(os.Getpid(), syscall.Gettid(), sig)
}
