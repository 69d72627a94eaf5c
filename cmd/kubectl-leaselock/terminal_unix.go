//go:build unix

package main

import (
	"errors"
	"io/fs"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/leaselock/leaselock"
)

// A terminal is this process's controlling terminal. Only one process group at a time can read from it, and gets
// its Ctrl-C and Ctrl-Z.
//
// If this process is a whole job of its shell's, the command's group gets the terminal from the start. In a script
// or a pipeline the others need it too. There it goes to whichever group has been stopped for using it.
type terminal struct {
	fd      int
	group   int  // this process's own
	lent    bool // the command's group has it
	signals chan<- os.Signal
}

// openTerminal returns nil if there is none.
func openTerminal() *terminal {
	fd, err := unix.Open("/dev/tty", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NOCTTY, 0)
	if err != nil {
		return nil
	}
	group, _ := unix.Getpgid(0) // It cannot fail for this process.
	return &terminal{fd: fd, group: group}
}

func (t *terminal) catch(signals chan<- os.Signal) {
	t.signals = signals
	signal.Notify(signals, syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU, syscall.SIGWINCH)
}

func (t *terminal) foreground() int {
	group, _ := unix.IoctlGetInt(t.fd, unix.TIOCGPGRP) // It is zero if the terminal has gone.
	return group
}

func (t *terminal) isOursAlone() bool {
	if t == nil || t.group != os.Getpid() || t.foreground() != t.group {
		return false
	}
	return !slices.ContainsFunc([]*os.File{os.Stdin, os.Stdout, os.Stderr}, func(stream *os.File) bool {
		info, err := stream.Stat()
		return err == nil && info.Mode()&(fs.ModeNamedPipe|fs.ModeSocket) != 0
	})
}

func (t *terminal) giveTo(group int) {
	// Otherwise a process in the background is stopped for this.
	signal.Ignore(syscall.SIGTTOU)
	_ = unix.IoctlSetPointerInt(t.fd, unix.TIOCSPGRP, group) // The terminal may have gone.
	if t.signals != nil {
		t.catch(t.signals)
	}
	t.lent = group != t.group
}

// takeBack reports whether the command's group had the terminal.
func (t *terminal) takeBack() (wasLent bool) {
	if t == nil || !t.lent {
		return false
	}
	t.giveTo(t.group)
	return true
}

// returnToJob is takeBack for a job that is to go on. It continues any other command of the pipeline that has been
// stopped for using the terminal, whether or not this process has heard of that yet.
func (t *terminal) returnToJob() (wasLent bool) {
	if !t.takeBack() {
		return false
	}
	_ = syscall.Kill(0, syscall.SIGCONT)
	return true
}

// onJobControl handles a signal that the terminal has sent to this process's own group.
func (c *child) onJobControl(sig os.Signal) {
	switch {
	case sig == syscall.SIGWINCH:
		c.signal(syscall.SIGWINCH)
	case sig != syscall.SIGTSTP && c.terminal.returnToJob():
		// Another command of the pipeline has asked for the terminal.
	default:
		c.toldToStop = true
		c.signal(syscall.SIGTSTP)
	}
}

// onStop handles the command being stopped by sig.
func (c *child) onStop(sig syscall.Signal) {
	t := c.terminal
	wantsTerminal := sig == syscall.SIGTTIN || sig == syscall.SIGTTOU
	switch {
	case t == nil:
	case wantsTerminal && (t.foreground() == t.group || t.foreground() == c.pid):
		t.giveTo(c.pid)
		c.signal(syscall.SIGCONT)
	case c.toldToEnd && wantsTerminal:
		c.signal(syscall.SIGKILL) // It has been told to end, and nobody is going to bring it to the foreground.
	case wantsTerminal, sig == syscall.SIGTSTP:
		c.suspend(sig)
	case t.lent || c.toldToStop:
		c.suspend(syscall.SIGTSTP)
	}
	// Otherwise someone has stopped the command alone, and will continue it. The lock is kept meanwhile.
}

// suspend stops this process too, so that its shell sees the job stop, and returns once that has been continued.
// Nothing renews the lock meanwhile, so no part of the command may run until the lock is known to be held still.
func (c *child) suspend(sig syscall.Signal) {
	c.signal(syscall.SIGSTOP)
	wasLent := c.terminal.takeBack()
	if !c.toldToStop {
		signal.Ignore(sig)
		_ = syscall.Kill(0, sig) // The rest of the job has not had it.
	}
	c.toldToStop = false
	stopSelf(sig)
	c.terminal.catch(c.terminal.signals)

	if errors.Is(c.renew(), leaselock.ErrLost) {
		c.signal(syscall.SIGKILL)
		return
	}
	if wasLent && c.terminal.foreground() == c.terminal.group {
		c.terminal.giveTo(c.pid)
	}
	c.signal(syscall.SIGCONT)
}
