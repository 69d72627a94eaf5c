package leaselock

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/hold"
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
func Do(ctx context.Context, l Locker, fn func(ctx context.Context) error) error {
	return do(ctx, l, Locker.Acquire, fn)
}

// TryDo is [Do] without the wait: if l is busy it returns a [*HeldError], and fn does not run. Inside a
// Reconcile that a [Waitlist] wraps, the request then comes back on its turn.
func TryDo(ctx context.Context, l Locker, fn func(ctx context.Context) error) error {
	return do(ctx, l, Locker.TryAcquire, fn)
}

func do(
	ctx context.Context, l Locker,
	acquire func(Locker, context.Context) (context.Context, error), fn func(context.Context) error,
) (err error) {
	if isNil(l) || fn == nil {
		return failure("do", invalid("the Locker or the function is nil: pass both"))
	}
	held, err := acquire(l, ctx)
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

// A Lock lets callers hold a key, among goroutines and processes alike: one at a time if it is from
// [Client.NewLock], and several if it is from [Client.NewSemaphore] or [Client.NewReadLock]. It is safe for
// concurrent use, and cheap enough to make for each use.
type Lock struct {
	client   *Client
	key      types.NamespacedName
	settings *settings // A pointer keeps Lock comparable.
	request  *acquire.Request

	// These serve WithSharedCount alone.
	opening *semaphore.Weighted     // held while a goroutine gets the hold that all will share
	shared  atomic.Pointer[counter] // the latest hold
}

var _ Locker = (*Lock)(nil)

// NewLock returns an exclusive Lock on the Lease named by key. It makes no request, and fails only with
// [ErrInvalid].
func (c *Client) NewLock(key types.NamespacedName, opts ...Option) (*Lock, error) {
	return c.newLock(atLock, key, record.Exclusive, opts)
}

// NewSemaphore returns a Lock whose holds are shares of key, for a limit from 1 to 64.
//
// At most limit callers hold the key at once. If their limits differ, the smallest applies. All that is said of a
// Lock holds for each share, and shares wait in one queue with exclusive holds.
func (c *Client) NewSemaphore(key types.NamespacedName, limit int, opts ...Option) (*Lock, error) {
	if problem := checkLimit(limit); problem != "" {
		return nil, failureOn("new lock", key, invalid(problem))
	}
	return c.newLock(atShare, key, limit, opts)
}

// NewReadLock returns the reader's side of a read-write lock, whose writer is [Client.NewLock] on the same
// key. It is a semaphore with a limit of 64.
func (c *Client) NewReadLock(key types.NamespacedName, opts ...Option) (*Lock, error) {
	return c.newLock(atShare, key, record.MaxLimit, opts)
}

func (c *Client) newLock(at site, key types.NamespacedName, limit int, opts []Option) (*Lock, error) {
	s, key, err := c.defaults.forKey(at, key, opts)
	if err == nil {
		err = cmp.Or(s.checkRenewBelow(), s.checkBatching())
	}
	if err == nil && s.identity == "" {
		err = invalid("this host has no name: use WithIdentity")
	}
	if err != nil {
		return nil, failureOn("new lock", key, err)
	}
	s.limit = limit
	return &Lock{client: c, key: key, settings: &s, request: c.request(key, s), opening: semaphore.NewWeighted(1)}, nil
}

// Acquire waits for the lock, and returns a context that carries the hold. That context ends when ctx does,
// at the last Release, or with the cause [ErrLost] if the hold is lost. Cancelling is not releasing: the
// hold is renewed until Release.
//
// Waiters are served in the order of their arrival, among the goroutines of one Client and among up to 32
// Clients. While the server is slow to answer, a Client joins that order late, and others may get ahead.
//
// If ctx already carries a hold on this key from the same Client, Acquire renews it and counts up. If the
// renewal fails the count is unchanged, and a lost hold gives ErrLost. Any other context contends. An exclusive
// hold may be entered as a share. The reverse would wait for itself, and fails with [ErrInvalid]. Re-entry keeps
// the limit and the slot of the hold, so a read lock that is entered as a semaphore does not obey that one's limit.
//
// On failure Acquire returns ctx itself. Permanent errors, such as Forbidden, come at once. If the
// wait ends, the error wraps the context's, and the last [*HeldError] or API error; Acquire may then take
// up to a second more to take back what it wrote.
func (l *Lock) Acquire(ctx context.Context) (context.Context, error) {
	return acquireAll(ctx, []*Lock{l}, true)
}

// TryAcquire is [Lock.Acquire] without the wait: it fails with a [*HeldError] if the lock is held, or if
// another goroutine of this Client is ahead of it. If the server hangs, it fails within about 10 s.
//
// Outside a [Waitlist], an exclusive Lock takes a free Lease ahead of waiters in other processes, and a share does
// so if it leaves room for them. Neither does so once a waiter has been overtaken twice.
func (l *Lock) TryAcquire(ctx context.Context) (context.Context, error) {
	return acquireAll(ctx, []*Lock{l}, false)
}

// Release counts down on the hold that ctx carries. At zero it ends the hold's contexts, then frees the
// Lease, or hands it to the next in the queue. It works with a cancelled context, and keeps trying for about two
// thirds of the TTL, from 3 s to 30 s. If the server stays out of reach it returns that error. Other Clients
// must then wait for the hold to expire, but this one need not.
//
// Every Release of a lost hold returns [ErrLost]. With no hold, Release writes nothing, logs an error and
// returns [ErrNotHeld].
func (l *Lock) Release(ctx context.Context) error { return releaseAll(ctx, []*Lock{l}) }

// Renew renews the hold that ctx carries, now, and leaves its count alone. It returns [ErrLost] if the hold
// is lost, and [ErrNotHeld] if there is none.
func (l *Lock) Renew(ctx context.Context) error {
	err := hold.ErrNone
	if h := l.owned(ctx); h != nil {
		err = h.Renew(ctx)
	}
	return failureOn("renew", l.key, err)
}

// Token returns the fencing token of the hold that ctx carries on this Lock's key, and false if it carries
// none. Reading it ends a batch: see [WithBatching]. Where locks are nested, use it in place of the function [Token].
func (l *Lock) Token(ctx context.Context) (int64, bool) {
	if h := l.inUse(ctx); h != nil {
		return h.Token()
	}
	return 0, false
}

// Slot returns the number of the share that ctx carries on this Lock's key. No other live share has that number,
// and it is below the limit of the Lock that took the share. Slot returns false if ctx carries no hold there,
// or an exclusive one.
func (l *Lock) Slot(ctx context.Context) (int, bool) {
	if h := l.inUse(ctx); h != nil {
		return h.Slot()
	}
	return 0, false
}
