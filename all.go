package leaselock

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/hold"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/waitlist"
)

// All returns a Locker that holds every one of locks, or none. Kinds and Clients may be mixed.
//
// It takes them in the order of their keys, whatever order they are given in, so two Alls never deadlock.
// The exception is one key in two clusters, which it takes in the order given. A key that is given twice is
// taken once, exclusively or with the lowest limit.
//
// Its context carries every hold, and ends when any is lost. Release frees them all, and joins the errors.
//
// With no Locks, or a nil one, its methods fail with [ErrInvalid].
func All(locks ...*Lock) Locker {
	if slices.ContainsFunc(locks, unusable) {
		return all(nil)
	}
	return all(slices.SortedStableFunc(slices.Values(locks), func(a, b *Lock) int {
		return cmp.Or(acquire.CompareKeys(a.key, b.key), cmp.Compare(a.settings.limit, b.settings.limit))
	}))
}

type all []*Lock

func (a all) Acquire(ctx context.Context) (context.Context, error) { return acquireAll(ctx, a, true) }

func (a all) TryAcquire(ctx context.Context) (context.Context, error) {
	return acquireAll(ctx, a, false)
}

func (a all) Release(ctx context.Context) error { return releaseAll(ctx, a) }

func unusable(l *Lock) bool { return l == nil || l.client == nil }

func checkLocks(ctx context.Context, locks []*Lock) error {
	if ctx == nil {
		return invalid("the context is nil: pass one")
	}
	if len(locks) == 0 || slices.ContainsFunc(locks, unusable) {
		return invalid("there is no Lock, or a nil one: pass Locks that a Client has made")
	}
	return nil
}

// acquireAll is every Acquire and TryAcquire, of one Lock or several. On failure it returns ctx itself.
func acquireAll(ctx context.Context, locks []*Lock, wait bool) (context.Context, error) {
	if err := checkLocks(ctx, locks); err != nil {
		return ctx, failure("acquire", err)
	}
	by := &call{wait: wait, ask: askWaitlist(ctx, locks, wait)}
	if key, err := by.ask.Pending(retryAfter); err != nil {
		locks[0].request.Observer.Asked(record.Lock, outcome(ctx, false, err))
		return ctx, failureOn("acquire", key, err)
	}
	held := ctx
	var entered []entry
	for _, l := range locks {
		if slices.ContainsFunc(entered, func(e entry) bool { return e.lock.request.ID() == l.request.ID() }) {
			continue
		}
		c, err := l.sameLease(held, entered)
		borrowed := c != nil
		if err == nil && !borrowed {
			c, err = l.acquire(held, by)
		}
		if err != nil {
			return ctx, raise(by.fail(ctx, l, entered, err))
		}
		entered = append(entered, entry{lock: l, counter: c, borrowed: borrowed})
		held = hold.Attach(held, l.request.ID(), c, len(entered))
	}
	by.ask.Served(false)
	return held, nil
}

// An entry is one Lock that a call has entered.
type entry struct {
	lock     *Lock
	counter  *counter
	borrowed bool // the hold is that of an earlier entry, which another Client has on the same Lease
}

// askWaitlist tells the Waitlist, if ctx is inside one, of the Locks that the call will not just re-enter.
func askWaitlist(ctx context.Context, locks []*Lock, wait bool) *waitlist.Ask {
	visit := waitlist.VisitIn(ctx)
	if visit == nil {
		return nil
	}
	var wants []waitlist.Want
	for _, l := range locks {
		if l.owned(ctx).Depth() == 0 {
			wants = append(wants, waitlist.Want{Request: l.request, MaxKeep: l.settings.maxKeep()})
		}
	}
	if wait {
		return visit.Ask(waitlist.Block, wants...)
	}
	return visit.Ask(waitlist.Try, wants...)
}

// undoTime is how long a call that is out of time waits for the holds that it gives back.
const undoTime = 300 * time.Millisecond

// fail ends a call that could not get l. It gives back the holds that the call has entered.
func (by *call) fail(ctx context.Context, l *Lock, entered []entry, err error) error {
	refused := !by.wait && errors.Is(err, ErrHeld)
	undoErr := undo(ctx, entered, refused)
	if refused {
		err = by.ask.Refused(ctx, l.request.ID(), by.seen, err, retryAfter(err))
	}
	err = wrapOn("acquire", l.key, err)
	if undoErr != nil {
		return errors.Join(err, undoErr)
	}
	return err
}

// undo counts down on each hold, all at once. After a refusal it waits for that while ctx lasts. Any other
// failure has used up the call's time, so releases that are slow go on without the caller.
func undo(ctx context.Context, entered []entry, refused bool) (failures error) {
	entered = slices.DeleteFunc(entered, func(e entry) bool { return e.borrowed })
	if len(entered) == 0 {
		return nil
	}
	results := make(chan error, len(entered))
	for _, e := range entered {
		e.lock.request.Lines.Background(0, func() error {
			err := wrapOn("release", e.lock.key, e.counter.exit(ctx, false))
			results <- err
			return err
		})
	}
	outOfTime, timeUp := ctx.Done(), (<-chan time.Time)(nil)
	if !refused {
		outOfTime, timeUp = nil, time.After(undoTime)
	}
	for left := len(entered); left > 0; {
		select {
		case err := <-results:
			failures = errors.Join(failures, err)
			left--
		case <-outOfTime:
			outOfTime, timeUp = nil, time.After(undoTime)
		case <-timeUp:
			return failures
		}
	}
	return failures
}

// sameLease returns the hold that another Client has just taken on l's Lease, if there is one. Two Clients may
// or may not reach one cluster, so only a read can tell whether their keys name the same Lease.
func (l *Lock) sameLease(ctx context.Context, entered []entry) (*counter, error) {
	for _, e := range entered {
		if e.lock.key != l.key {
			continue
		}
		v, err := l.request.Lease.Read(ctx)
		if err != nil {
			return nil, err
		}
		if _, same := v.Find(e.counter.Stored()); same {
			return e.counter, nil
		}
	}
	return nil, nil
}

// releaseAll is every Release. It counts down once on each distinct hold, the last first.
func releaseAll(ctx context.Context, locks []*Lock) error {
	if err := checkLocks(ctx, locks); err != nil {
		return failure("release", err)
	}
	var failures []error
	for i, l := range slices.Backward(locks) {
		sameHold := func(earlier *Lock) bool { return earlier.key == l.key && earlier.owned(ctx) == l.owned(ctx) }
		if !slices.ContainsFunc(locks[:i], sameHold) {
			failures = append(failures, wrapOn("release", l.key, l.release(ctx)))
		}
	}
	if len(failures) == 1 {
		return raise(failures[0])
	}
	return raise(errors.Join(failures...))
}
