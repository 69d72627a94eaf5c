package leaselock

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/leaselock/leaselock/internal/store"
)

const (
	maxFaults    = 6 // retries after passing faults, over about 1.5 s
	firstBackoff = 25 * time.Millisecond
	maxRaces     = 64 // retries after lost races, each of which someone else won
	raceBackoff  = 2 * time.Millisecond
)

// A retrier paces and bounds the retries of one call. Its methods return nil if the call should try again.
type retrier struct {
	longest       time.Duration // the longest pause
	spread        time.Duration // the most to add to a pause after a lost race
	onFault       func(error)   // optional
	faults, races int
	last          error // the last fault
}

func (r *retrier) afterFault(ctx context.Context, err error) error {
	if ctx.Err() != nil && (errors.Is(err, ctx.Err()) || errors.Is(err, context.Canceled)) {
		return interrupted(ctx, r.last) // The request was only cut short: the fault before it says more.
	}
	r.last = err
	if r.onFault != nil {
		r.onFault(err)
	}
	if r.faults++; r.faults > maxFaults || !passing(err) && store.FaultOf(err) != store.Unknown {
		return err
	}
	pause := jitter(firstBackoff << (r.faults - 1))
	if seconds, ok := apierrors.SuggestsClientDelay(err); ok {
		pause += time.Duration(seconds) * time.Second
	}
	return r.pause(ctx, pause)
}

func (r *retrier) afterRace(ctx context.Context) error {
	if r.races++; r.races > maxRaces {
		return errContended
	}
	return r.pause(ctx, jitter(time.Duration(r.races-1)*raceBackoff)+rand.N(r.spread+1))
}

func (r *retrier) pause(ctx context.Context, d time.Duration) error {
	if !sleep(ctx, min(d, r.longest)) {
		return interrupted(ctx, r.last)
	}
	return nil
}

// fetch makes a read, and repeats it after passing faults.
func fetch[T any](ctx context.Context, timeout time.Duration, retry *retrier, read func(context.Context) (T, error)) (T, error) {
	for {
		attempt, cancel := context.WithTimeout(ctx, timeout)
		value, err := read(attempt)
		cancel()
		if err == nil {
			return value, nil
		}
		if err = retry.afterFault(ctx, err); err != nil {
			return value, err
		}
	}
}

// passing reports whether err may go away by itself, so that a call that waits should keep waiting.
func passing(err error) bool {
	fault := store.FaultOf(err)
	return fault == store.Passing || fault == store.Busy || errors.Is(err, errContended)
}

// sleep reports whether ctx outlasted d.
func sleep(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		select {
		case <-ctx.Done():
		case <-time.After(d):
		}
	}
	return ctx.Err() == nil
}

// jitter returns a random duration between 3/4 and 5/4 of d.
func jitter(d time.Duration) time.Duration {
	return d - d/4 + rand.N(d/2+1)
}
