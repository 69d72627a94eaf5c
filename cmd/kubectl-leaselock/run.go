package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/record"
)

// readLimit is the limit of a read lock.
const readLimit = 64

// A job is a command to run under a lock.
type job struct {
	*invocation
	name         string
	ttl, timeout time.Duration
	limit        int // zero for an exclusive lock
	reason       string
	waits        bool

	command command
	signals chan os.Signal
}

// A command is a program to start.
type command struct {
	path      string
	args, env []string
}

// A supervision is what watching over a command needs to know of its lock.
type supervision struct {
	signals chan os.Signal
	grace   time.Duration // from a loss to SIGKILL
	renew   func() error
}

// An outcome is how a command ended, or the wait for it.
type outcome struct {
	code        int
	interrupted bool // by SIGINT
}

func (o *outcome) Error() string { return fmt.Sprint("exit code ", o.code) }

// endedBy follows the shell: a signal gives 128 plus its number.
func endedBy(sig os.Signal) *outcome {
	number, _ := sig.(syscall.Signal)
	return &outcome{code: exitSignal + int(number), interrupted: sig == os.Interrupt}
}

func (in *invocation) run() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run [--ttl D] [--timeout D] [--limit N | --read] [--reason R] NAME -- COMMAND...",
		Short: "Run a command while holding a lock", ValidArgsFunction: in.completeLease,
	}
	j, flags := &job{invocation: in, signals: make(chan os.Signal, 8)}, cmd.Flags()
	flags.DurationVar(&j.ttl, "ttl", 15*time.Second, "how long a waiter watches this process's lock, should it die")
	flags.DurationVar(&j.timeout, "timeout", 0, "give up after waiting this long; 0 does not wait (default no limit)")
	flags.IntVar(&j.limit, "limit", 0, "take one of `N` permits, from 1 to 64")
	flags.StringVar(&j.reason, "reason", "", "what others are shown as the reason")
	read := flags.Bool("read", false, "take a read lock")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		switch {
		case cmd.ArgsLenAtDash() != 1 || len(args) < 2:
			return usageError("give a Lease and a command, as in: run NAME -- COMMAND...")
		case *read && flags.Changed("limit"):
			return usageError("give --limit or --read, not both")
		case flags.Changed("limit") && (j.limit < 1 || j.limit > readLimit):
			return usageError("--limit is %d: use 1 to %d", j.limit, readLimit)
		case j.timeout < 0:
			return usageError("--timeout is negative")
		case in.output != "":
			return usageError("run has no output of its own: leave out -o")
		case *read:
			j.limit = readLimit
		}
		j.name, j.waits = args[0], j.timeout > 0 || !flags.Changed("timeout")
		if err := cmp.Or(checkName(j.name), j.findCommand(args[1:])); err != nil {
			return err
		}
		err := j.run(cmd.Context())
		var ended *outcome
		if !errors.As(err, &ended) {
			return in.explain(err, exitRunError)
		}
		if ended.interrupted {
			passInterruptOn()
		}
		return exit{code: ended.code}
	}
	return cmd
}

func (j *job) findCommand(args []string) error {
	path, err := exec.LookPath(args[0])
	if err != nil && !errors.Is(err, exec.ErrDot) { // A shell finds what "." on PATH leads to.
		return cannotRun(err)
	}
	j.command = command{path: path, args: args}
	return nil
}

func cannotRun(err error) error {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exit{exitNotFound, err}
	}
	return exit{exitCannotRun, err}
}

// run always returns an error, which is an *outcome unless the plugin itself has failed.
func (j *job) run(ctx context.Context) error {
	catchSignals(j.signals)
	ctx, stopListening := untilSignalled(ctx, j.signals)
	h, err := j.acquire(ctx)
	err = cmp.Or(stopListening(), err)
	if err == nil && h.held == nil {
		return becomeCommand(j.command) // The outer run watches over it.
	}
	if err == nil {
		err = j.runCommand(h)
	}
	if h.held == nil {
		return err
	}
	switch releaseErr := h.lock.Release(h.held); {
	case errors.Is(releaseErr, leaselock.ErrLost):
		return exit{exitLost, releaseErr}
	case releaseErr != nil:
		say("the lock is left to expire: %v", releaseErr)
	}
	for len(j.signals) > 0 {
		if <-j.signals == os.Interrupt {
			passInterruptOn() // Ctrl-C came during the release.
		}
	}
	return err
}

// A holding is a lock that this process has taken, and must release.
type holding struct {
	lock *leaselock.Lock
	held context.Context //nolint:containedctx // It is the hold, and nil if there is none.
}

// acquire gets the lock, unless an outer run has it, and sets the command's environment.
func (j *job) acquire(ctx context.Context) (holding, error) {
	if err := j.connect(ctx); err != nil {
		return holding{}, err
	}
	lock, err := j.newLock()
	if err != nil {
		return holding{}, err
	}
	// This also reports a cluster that is out of reach, which Acquire would wait for.
	before, err := j.locks.Inspect(ctx, j.key(j.name))
	if err != nil {
		return holding{}, err
	}
	if outer, ok := outerHoldOn(before); ok {
		if !outer.admits(j.limit) {
			return holding{}, fmt.Errorf("an outer run shares %v with others, so this one would wait for itself: "+
				"give the outer run the stricter lock", before.Key)
		}
		j.command.env = outer.environ()
		return holding{}, nil
	}

	held, err := j.wait(ctx, lock, before)
	if err != nil {
		return holding{}, err
	}
	after, err := j.locks.Inspect(held, before.Key)
	j.command.env = ownHold(held, lock, after).environ()
	return holding{lock: lock, held: held}, err
}

func (j *job) newLock() (*leaselock.Lock, error) {
	opts := []leaselock.Option{leaselock.WithTTL(j.ttl), leaselock.WithReason(j.reason)}
	if j.timeout > 0 {
		opts = append(opts, leaselock.WithAcquireTimeout(j.timeout))
	}
	if j.limit > 0 {
		return j.locks.NewSemaphore(j.key(j.name), j.limit, opts...)
	}
	return j.locks.NewLock(j.key(j.name), opts...)
}

func (j *job) runCommand(h holding) error {
	if holder, ok := leaselock.Abandoned(h.held); ok {
		say("took over from %q, which never released", holder)
	}
	ended, err := supervision{
		signals: j.signals,
		// A loss comes one margin before the Lease can expire. The command gets half of that to end by itself.
		grace: record.Hold{TTL: j.ttl}.Margin() / 2,
		renew: func() error { return h.lock.Renew(h.held) },
	}.supervise(h.held, j.command)
	if err != nil {
		return err
	}
	return &ended
}
