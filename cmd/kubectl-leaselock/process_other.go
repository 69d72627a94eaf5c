//go:build unix && !linux

package main

import "syscall"

// dieWithParent can do nothing here: only Linux ties a process's life to its parent's.
func dieWithParent(*syscall.SysProcAttr) {}
