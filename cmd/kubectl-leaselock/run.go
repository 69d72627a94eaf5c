package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock"
)

const envToken, envSlot = "LEASELOCK_TOKEN", "LEASELOCK_SLOT"

// A job is a command to run under a lock.
type job struct {
	ttl, timeout time.Duration
	limit        int
	read         bool
	reason       string

	patient bool // it has no time-out
	signals chan os.Signal
}

func run(flags *pflag.FlagSet) func(context.Context, *invocation) error {
	j := &job{signals: make(chan os.Signal, 8)}
	flags.DurationVar(&j.ttl, "ttl", 15*time.Second, "how long the lock outlives this process, should it die")
	flags.DurationVar(&j.timeout, "timeout", 0, "give up after waiting this long; 0 does not wait (default no limit)")
	flags.IntVar(&j.limit, "limit", 0, "take one of `N` permits, from 1 to 64")
	flags.BoolVar(&j.read, "read", false, "take a read lock")
	flags.StringVar(&j.reason, "reason", "", "what others are shown as the reason")
	return func(ctx context.Context, in *invocation) error {
		switch {
		case flags.ArgsLenAtDash() != 1 || flags.NArg() < 2:
			return usageError("give a Lease and a command, as in: run NAME -- COMMAND...")
		case j.read && flags.Changed("limit"):
			return usageError("give --limit or --read, not both")
		case j.timeout < 0:
			return usageError("--timeout is negative")
		case in.output != "":
			return usageError("run has no output of its own: leave out -o")
		}
		j.patient = !flags.Changed("timeout")
		err := j.run(ctx, in)
		if err != nil && !errors.As(err, &exit{}) && !errors.Is(err, leaselock.ErrInvalid) {
			return exit{exitRunError, in.explain(err)}
		}
		return err
	}
}

func (j *job) newLock(in *invocation) (*leaselock.Lock, error) {
	if err := in.connect(); err != nil {
		return nil, err
	}
	key := types.NamespacedName{Namespace: in.namespace, Name: in.flags.Arg(0)}
	opts := []leaselock.Option{leaselock.WithTTL(j.ttl), leaselock.WithReason(j.reason)}
	if j.timeout > 0 {
		opts = append(opts, leaselock.WithAcquireTimeout(j.timeout))
	}
	switch {
	case j.read:
		return in.locks.NewReadLock(key, opts...)
	case in.flags.Changed("limit"):
		return in.locks.NewSemaphore(key, j.limit, opts...)
	}
	return in.locks.NewLock(key, opts...)
}

func (j *job) run(ctx context.Context, in *invocation) error {
	lock, err := j.newLock(in)
	if err != nil {
		return err
	}
	// The command gets signals from here, and must not be killed by a context.
	cmd := exec.CommandContext(context.WithoutCancel(ctx), in.flags.Arg(1), in.flags.Args()[2:]...)
	if cmd.Err != nil {
		return cannotRun(cmd.Err)
	}
	signal.Notify(j.signals, passedOn...)
	held, err := j.acquire(ctx, in, lock)
	if err != nil {
		return err
	}
	if holder, ok := leaselock.Abandoned(held); ok {
		say("took over from %q, which never released", holder)
	}
	token, _ := lock.Token(held)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, envSlot+"=") }) // An outer run's.
	cmd.Env = append(cmd.Env, fmt.Sprint(envToken, "=", token))
	if slot, ok := lock.Slot(held); ok {
		cmd.Env = append(cmd.Env, fmt.Sprint(envSlot, "=", slot))
	}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr

	outcome := j.supervise(held, cmd)
	switch err := lock.Release(held); {
	case errors.Is(err, leaselock.ErrLost):
		return exit{exitLost, err}
	case err != nil:
		say("the lock is left to expire: %v", err)
	}
	return outcome
}

// acquire waits for the lock, unless a signal ends the wait.
func (j *job) acquire(ctx context.Context, in *invocation, lock *leaselock.Lock) (context.Context, error) {
	ctx, interrupt := context.WithCancelCause(ctx)
	acquired := make(chan struct{})
	listening := make(chan struct{})
	go func() {
		defer close(listening)
		select {
		case sig := <-j.signals:
			interrupt(exit{code: exitSignal + number(sig)})
		case <-acquired:
		}
	}()
	held, err := j.wait(ctx, in, lock)
	close(acquired)
	<-listening
	switch {
	case ctx.Err() != nil && err == nil:
		_ = lock.Release(held) // If this fails, the hold expires.
		fallthrough
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case errors.Is(err, leaselock.ErrHeld):
		return nil, exit{exitTimeout, fmt.Errorf("gave up waiting: %w", err)}
	}
	return held, err
}

func (j *job) wait(ctx context.Context, in *invocation, lock *leaselock.Lock) (context.Context, error) {
	// This also reports a cluster that is out of reach, which Acquire would wait for.
	seen, err := in.locks.Inspect(ctx, types.NamespacedName{Namespace: in.namespace, Name: in.flags.Arg(0)})
	if err != nil {
		return nil, err
	}
	if !j.patient && j.timeout == 0 {
		return lock.TryAcquire(ctx)
	}
	waiting, stop := context.WithCancel(ctx)
	defer stop()
	go announce(waiting, in.locks, seen)
	held, err := lock.Acquire(logr.NewContext(ctx, longWaitLogger))
	if errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, leaselock.ErrHeld) {
		err = exit{exitTimeout, fmt.Errorf("gave up waiting: %w", err)}
	}
	return held, err
}

// announce says who is in the way, if the wait goes on for more than a moment. before is the Lease as it was
// when the wait began.
func announce(waiting context.Context, locks *leaselock.Client, before leaselock.Status) {
	for pause := 200 * time.Millisecond; ; pause *= 2 {
		select {
		case <-waiting.Done():
			return
		case <-time.After(pause):
		}
		// If nobody held it before and nobody waits, the holder may be this process, whose reply is slow.
		now, err := locks.Inspect(waiting, before.Key)
		if err == nil && now.Holder != "" && (before.Holder != "" || len(now.Waiters) > 0) {
			say("waiting for %v, held by %s", now.Key, holders(now))
			return
		}
	}
}

// longWaitLogger passes on what the library says of a wait. A loss is reported by run itself.
var longWaitLogger = funcr.New(func(_, line string) {
	if strings.Contains(line, "waiting for a lock") {
		say("%s", line)
	}
}, funcr.Options{LogInfoLevel: new(string)})

func holders(s leaselock.Status) string {
	var all []string
	for _, h := range holdsOf(s) {
		if all = append(all, fmt.Sprintf("%q", h.Holder)); h.Reason != "" {
			all[len(all)-1] += fmt.Sprintf(" (%s)", h.Reason)
		}
	}
	return strings.Join(all, ", ")
}

// supervise runs cmd until it has ended, and returns its exit code as an error, if that is not zero.
func (j *job) supervise(held context.Context, cmd *exec.Cmd) error {
	// Linux sends the command its death signal when the thread that started it ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer isolate(cmd)()
	if err := cmd.Start(); err != nil {
		return cannotRun(err)
	}
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()

	// A loss comes min(TTL/3, 5 s) before the Lease can expire. The command gets half of that to stop by itself.
	lost, kill := held.Done(), (<-chan time.Time)(nil)
	for {
		select {
		case sig := <-j.signals:
			signalGroup(cmd, sig)
		case <-lost:
			terminateGroup(cmd)
			lost, kill = nil, time.After(min(j.ttl/3, 5*time.Second)/2)
		case <-kill:
			signalGroup(cmd, os.Kill)
		case err := <-ended:
			if held.Err() != nil {
				signalGroup(cmd, os.Kill) // Its children may have outlived it.
			}
			if failed := (*exec.ExitError)(nil); errors.As(err, &failed) {
				return exit{code: exitCode(failed.ProcessState)}
			}
			return err
		}
	}
}

func cannotRun(err error) error {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exit{exitNotFound, err}
	}
	return exit{exitCannotRun, err}
}

func number(sig os.Signal) int {
	n, _ := sig.(syscall.Signal)
	return int(n)
}

// exitCode follows the shell: a command that a signal ended gives 128 plus the signal's number.
func exitCode(state *os.ProcessState) int {
	if status, ok := state.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return exitSignal + number(status.Signal())
	}
	return state.ExitCode()
}
