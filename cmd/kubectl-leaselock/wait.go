package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"

	"github.com/leaselock/leaselock"
)

// untilSignalled returns a context that ends at the first signal, with an outcome as its cause. stop ends the
// listening, and returns that cause if there is one. After that the context never ends.
func untilSignalled(ctx context.Context, signals <-chan os.Signal) (_ context.Context, stop func() error) {
	ctx, interrupt := context.WithCancelCause(ctx)
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		select {
		case sig := <-signals:
			interrupt(endedBy(sig))
		case <-stopping:
		}
	}()
	return ctx, func() error {
		close(stopping)
		<-stopped
		return context.Cause(ctx)
	}
}

// wait gets the lock. before is the Lease as it is now.
func (j *job) wait(ctx context.Context, lock *leaselock.Lock, before leaselock.Status) (context.Context, error) {
	acquire := lock.TryAcquire
	if j.waits {
		acquire = lock.Acquire
		waiting, stop := context.WithCancel(ctx)
		defer stop()
		go announce(waiting, j.locks, before)
	}
	held, err := acquire(logr.NewContext(ctx, longWaitLogger))
	if errors.Is(err, leaselock.ErrHeld) || j.waits && errors.Is(err, context.DeadlineExceeded) {
		err = exit{exitBusy, fmt.Errorf("gave up waiting: %w", withReason(err))}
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

func holders(s leaselock.Status) string {
	var all []string
	for _, h := range holdsOf(s) {
		text := strconv.Quote(h.Holder)
		if h.Reason != "" {
			text += fmt.Sprintf(" (%s)", h.Reason)
		}
		all = append(all, text)
	}
	return strings.Join(all, ", ")
}

// longWaitLogger passes on what the library says of a wait. A loss is reported by run itself.
var longWaitLogger = funcr.New(func(_, line string) {
	if strings.Contains(line, "waiting for a lock") {
		say("%s", line)
	}
}, funcr.Options{LogInfoLevel: new(string)})
