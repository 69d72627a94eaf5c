//go:build unix

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"syscall"
	"time"
)

// endings are the signals that ask a command to end. They end a wait too.
var endings = []os.Signal{
	syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGALRM, syscall.SIGABRT,
}

// catchSignals has the signals that would end this process sent to caught, but for those that it was started
// ignoring. Those stay ignored, and so the command ignores them too.
func catchSignals(caught chan<- os.Signal) {
	if signal.Ignored(syscall.SIGINT) {
		// A shell has a background command ignore both, but Go can tell that only of SIGINT and SIGHUP.
		signal.Ignore(syscall.SIGQUIT)
	}
	for _, sig := range append([]os.Signal{syscall.SIGUSR1, syscall.SIGUSR2}, endings...) {
		if !signal.Ignored(sig) {
			signal.Notify(caught, sig)
		}
	}
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // A message to a closed pipe must not end this process.
}

// passInterruptOn ends this process by SIGINT if that is how the command ended, at a terminal. A shell that has
// seen Ctrl-C goes on with its script if its command merely exits, with whatever code.
func passInterruptOn() {
	if openTerminal() != nil {
		signal.Reset(syscall.SIGINT)
		_ = syscall.Kill(os.Getpid(), syscall.SIGINT)
		time.Sleep(time.Second) // Another thread may be the one to get it.
	}
}

// becomeCommand runs the command in this process's place.
func becomeCommand(c command) error {
	return c.withShellFallback(func(c command) error { return syscall.Exec(c.path, c.args, c.env) })
}

// withShellFallback starts c, and has the shell run it if it is a script that names no interpreter.
func (c command) withShellFallback(start func(command) error) error {
	err := start(c)
	if errors.Is(err, syscall.ENOEXEC) {
		err = start(command{path: "/bin/sh", args: append([]string{"sh", c.path}, c.args[1:]...), env: c.env})
	}
	if err != nil {
		return cannotRun(fmt.Errorf("%s: %w", c.path, err))
	}
	return nil
}

// A child is a running command. It leads a process group of its own, so that all of it can be ended.
type child struct {
	supervision
	pid      int
	terminal *terminal // nil if there is none

	toldToEnd  bool // by a signal, or because the lock is lost
	toldToStop bool
}

// supervise runs a command until it has ended. After a signal or a loss, that means its whole process group.
func (s supervision) supervise(held context.Context, cmd command) (outcome, error) {
	// Linux sends the command its death signal when the thread that started it ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	c := &child{supervision: s, terminal: openTerminal()}
	if err := cmd.withShellFallback(c.start); err != nil {
		c.terminal.takeBack()
		return outcome{}, err
	}
	// These are caught only now, so that the command has inherited whether they are ignored.
	jobControl := make(chan os.Signal, 8)
	if c.terminal != nil {
		c.terminal.catch(jobControl)
	}

	var (
		ended      *outcome
		kill, poll <-chan time.Time
		lost       = held.Done()
		changes    = c.watch()
	)
	for ended == nil || c.toldToEnd && groupLives(c.pid) {
		if ended != nil {
			poll = time.After(20 * time.Millisecond)
		}
		select {
		case <-poll:
		case sig := <-s.signals:
			c.passOn(sig)
		case sig := <-jobControl:
			c.onJobControl(sig)
		case <-lost:
			c.passOn(syscall.SIGTERM)
			lost, kill = nil, time.After(s.grace)
		case <-kill:
			c.signal(syscall.SIGKILL)
		case status := <-changes:
			if status.Stopped() {
				c.onStop(status.StopSignal())
			} else {
				ended = c.onEnd(status)
				c.toldToEnd = c.toldToEnd || status.Signaled() || held.Err() != nil
			}
		}
	}
	return *ended, nil
}

func (c *child) start(cmd command) (err error) {
	attr := &syscall.SysProcAttr{Setpgid: true}
	dieWithParent(attr)
	if c.terminal.isOursAlone() {
		attr.Foreground, attr.Ctty = true, c.terminal.fd
		c.terminal.lent = true
	}
	c.pid, err = syscall.ForkExec(cmd.path, cmd.args, &syscall.ProcAttr{
		Env: cmd.env, Files: []uintptr{0, 1, 2}, Sys: attr,
	})
	return err
}

// watch reports each time that the command stops, and then its end.
func (c *child) watch() <-chan syscall.WaitStatus {
	changes := make(chan syscall.WaitStatus)
	go func() {
		for {
			var status syscall.WaitStatus
			if _, err := syscall.Wait4(c.pid, &status, syscall.WUNTRACED, nil); errors.Is(err, syscall.EINTR) {
				continue
			}
			changes <- status
			if !status.Stopped() {
				return
			}
		}
	}()
	return changes
}

// signal signals the command's process group. That fails only if all of it has ended.
func (c *child) signal(sig syscall.Signal) { _ = syscall.Kill(-c.pid, sig) }

func (c *child) passOn(sig os.Signal) {
	c.signal(sig.(syscall.Signal))
	if slices.Contains(endings, sig) {
		c.toldToEnd = true
		c.signal(syscall.SIGCONT) // A process that is stopped cannot act on it.
	}
}

func (c *child) onEnd(status syscall.WaitStatus) *outcome {
	hadTerminal := c.terminal.returnToJob()
	if !status.Signaled() {
		return &outcome{code: status.ExitStatus()}
	}
	sig := status.Signal()
	if hadTerminal && !c.toldToEnd && (sig == syscall.SIGINT || sig == syscall.SIGQUIT) {
		// The key that ended the command was meant for the script around it too. This process has heard it already.
		if syscall.Kill(0, sig) == nil && !signal.Ignored(sig) {
			<-c.signals
		}
	}
	return endedBy(sig)
}
