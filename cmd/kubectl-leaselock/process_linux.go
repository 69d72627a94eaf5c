package main

import "syscall"

// dieWithParent has the kernel kill the command if this process is killed, and so can no longer renew the lock.
func dieWithParent(attr *syscall.SysProcAttr) { attr.Pdeathsig = syscall.SIGKILL }
