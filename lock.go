package leaselock

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/record"
)

// A Locker is a reentrant lock whose holds travel in contexts. [*Lock] implements it and states the contract.
type Locker interface {
	// Acquire waits for the lock, and returns a context that carries the hold.
	Acquire(ctx context.Context) (context.Context, error)
	// TryAcquire is Acquire without the wait.
	TryAcquire(ctx context.Context) (context.Context, error)
	// Release undoes one Acquire, given the context that it returned.
	Release(ctx context.Context) error
}

// Do runs fn while holding l, and releases l even if fn panics. The context that fn gets ends if the lock is
// lost, and re-enters the lock when passed to Do again.
//
// Do returns fn's error joined with Release's, so a lost lock gives [ErrLost] even if fn returned nil.
func Do(ctx context.Context, l Locker, fn func(ctx context.Context) error) (err error) {
	if isNil(l) || fn == nil {
		return failure("do", invalid("the Locker or the function is nil: pass both"))
	}
	held, err := l.Acquire(ctx)
	if err != nil {
		return err
	}
	defer func() {
		if releaseErr := l.Release(held); releaseErr != nil {
			err = errors.Join(err, releaseErr)
		}
	}()
	return fn(held)
}

// A Lock admits one hold at a time to a key, among goroutines and processes alike. It is safe for
// concurrent use, and cheap enough to make for each use. Get one from [Client.NewLock].
type Lock struct {
	t *target

	// These serve WithSharedCount alone.
	opening *semaphore.Weighted  // held while a goroutine gets the hold that all will share
	shared  atomic.Pointer[hold] // the latest hold
}

var _ Locker = (*Lock)(nil)

// NewLock returns a Lock on the Lease named by key. It makes no request, and fails only with [ErrInvalid].
func (c *Client) NewLock(key types.NamespacedName, opts ...Option) (*Lock, error) {
	t, err := c.target(c.defaults, atLock, key, opts)
	if err == nil {
		err = t.checkRenewBelow()
	}
	if err == nil && t.identity == "" {
		err = invalid("this host has no name: use WithIdentity")
	}
	if err != nil {
		return nil, failureOn("new lock", key, err)
	}
	return &Lock{t: t, opening: semaphore.NewWeighted(1)}, nil
}

// Acquire waits for the lock, and returns a context that carries the hold. That context ends when ctx does,
// at the last Release, or with the cause [ErrLost] if the hold is lost. Cancelling is not releasing: the
// hold is renewed until Release.
//
// Waiters are served in the order of their arrival, among the goroutines of one Client and among up to 32
// Clients.
//
// If ctx already carries a hold on this key from the same Client, Acquire renews it and counts up. If the
// renewal fails the count is unchanged, and a lost hold gives ErrLost. Any other context contends.
//
// On failure Acquire returns ctx itself. Errors that will not pass, such as Forbidden, come at once. If the
// wait ends, the error wraps the context's, and the last [*HeldError] or API error; Acquire may then take
// up to 0.7 s more to take back what it wrote.
func (l *Lock) Acquire(ctx context.Context) (context.Context, error) { return l.acquire(ctx, true) }

// TryAcquire is [Lock.Acquire] without the wait: it fails with a [*HeldError] if the lock is held, or if
// another goroutine of this Client is ahead of it. It does not defer to waiters in other processes.
func (l *Lock) TryAcquire(ctx context.Context) (context.Context, error) { return l.acquire(ctx, false) }

func (l *Lock) acquire(ctx context.Context, wait bool) (context.Context, error) {
	limited := ctx
	if l.t.acquireTimeout > 0 {
		var cancel context.CancelFunc
		limited, cancel = context.WithTimeout(ctx, l.t.acquireTimeout)
		defer cancel()
	}
	h, opened, err := l.enter(limited, wait)
	l.t.client.metrics.asked(limited, record.Lock, opened, err)
	if err != nil {
		return ctx, failureOn("acquire", l.t.key, err)
	}
	return h.attach(ctx), nil
}

// enter counts up on the caller's hold, or else opens a new one.
func (l *Lock) enter(ctx context.Context, wait bool) (_ *hold, opened bool, _ error) {
	if h := l.carried(ctx); h != nil {
		if entered, err := h.reenter(ctx); entered || err != nil {
			return h, false, err
		}
	}
	ln := l.t.client.lines.join(l.t.key)
	defer l.t.client.lines.leave(l.t.key)
	if !l.t.sharedCount {
		defer l.t.client.metrics.waiting()()
		h, err := l.open(ctx, ln, wait)
		return h, true, err
	}
	for {
		h, opened, err := l.sharedHold(ctx, ln, wait)
		if opened || err != nil {
			return h, opened, err
		}
		if entered, err := h.reenter(ctx); entered || err != nil {
			return h, false, err
		}
	}
}

// sharedHold returns the Lock's current hold, or opens one. Goroutines that arrive while one is being opened
// wait for that one.
func (l *Lock) sharedHold(ctx context.Context, ln *line, wait bool) (h *hold, opened bool, err error) {
	if h = l.shared.Load(); h.depth() > 0 {
		return h, false, nil
	}
	defer l.t.client.metrics.waiting()()
	if err = l.pass(ctx, l.opening, ln, wait); err == nil {
		defer l.opening.Release(1)
	}
	if h = l.shared.Load(); h.depth() > 0 {
		return h, false, nil
	}
	if err != nil {
		return nil, false, err
	}
	if h, err = l.open(ctx, ln, wait); err == nil {
		l.shared.Store(h)
	}
	return h, true, err
}

// open gets a new hold: first the front of this Client's line, then the Lease.
func (l *Lock) open(ctx context.Context, ln *line, wait bool) (*hold, error) {
	if err := l.pass(ctx, ln.front, ln, wait); err != nil {
		return nil, err
	}
	granted, err := contend(ctx, l.t, ln, wait)
	if err != nil {
		ln.front.Release(1)
		return nil, err
	}
	return startHold(ctx, l.t, granted), nil
}

// Release counts down on the hold that ctx carries. At zero it ends the hold's contexts, then frees the
// Lease. It works with a cancelled context, under a time limit of its own; if the server stays out of reach
// it returns that error, and the Lease is left to expire.
//
// Every Release of a lost hold returns [ErrLost]. With no hold, Release writes nothing, logs an error and
// returns [ErrNotHeld].
func (l *Lock) Release(ctx context.Context) error {
	err := errNoHold
	if h := l.owned(ctx); h != nil {
		err = h.exit(ctx)
	}
	if errors.Is(err, ErrNotHeld) {
		// A deferred call drops the result.
		l.t.log(ctx).Error(err, "Release without a hold")
	}
	return failureOn("release", l.t.key, err)
}

// Renew renews the hold that ctx carries, now, and leaves its count alone. It returns [ErrLost] if the hold
// is lost, and [ErrNotHeld] if there is none.
func (l *Lock) Renew(ctx context.Context) error {
	err := errNoHold
	if h := l.owned(ctx); h != nil {
		err = h.renew(ctx)
	}
	return failureOn("renew", l.t.key, err)
}

var errNoHold = fmt.Errorf("%w: pass the context that Acquire returned, and release once for each Acquire", ErrNotHeld)

func (l *Lock) carried(ctx context.Context) *hold {
	h, _ := ctx.Value(holdKey{l.t.client, l.t.key}).(*hold)
	return h
}

func (l *Lock) owned(ctx context.Context) *hold {
	if h := l.carried(ctx); h != nil {
		return h
	}
	return l.shared.Load()
}
