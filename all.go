package leaselock

import (
	"cmp"
	"context"
	"errors"
	"slices"
)

// All returns a Locker that holds every one of locks, or none. Kinds and Clients may be mixed.
//
// It takes them in the order of their keys, whatever order they are given in, so two Alls never deadlock. A
// key that is given twice is taken once, exclusively or with the lowest limit. Its context carries every hold,
// and ends when any is lost. Release frees them all, and joins the errors.
//
// With no Locks, or a nil one, its methods fail with [ErrInvalid].
func All(locks ...*Lock) Locker {
	if slices.ContainsFunc(locks, unusable) {
		return all(nil)
	}
	return all(slices.SortedStableFunc(slices.Values(locks), func(a, b *Lock) int {
		return cmp.Or(cmp.Compare(a.key.Namespace, b.key.Namespace), cmp.Compare(a.key.Name, b.key.Name),
			cmp.Compare(a.settings.limit, b.settings.limit))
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
	held := ctx
	enter := func(m manner) (err error) {
		held, err = enterAll(ctx, locks, m)
		return err
	}
	var err error
	switch v := visitIn(ctx); {
	case v == nil:
		err = enter(manner{wait: wait})
	case wait:
		v.giveUp(notYetHeld(ctx, locks)) // It would stand behind its own place.
		err = enter(manner{wait: true})
	default:
		err = v.ask(ctx, notYetHeld(ctx, locks), false, func(kept turns) error { return enter(manner{inTurn: true, turns: kept}) })
	}
	return held, raise(err)
}

// notYetHeld returns the first Lock of each key that ctx would not re-enter.
func notYetHeld(ctx context.Context, locks []*Lock) []*Lock {
	locks = slices.CompactFunc(slices.Clone(locks), func(a, b *Lock) bool { return a.key == b.key })
	return slices.DeleteFunc(locks, func(l *Lock) bool { return l.owned(ctx).Depth() > 0 })
}

func enterAll(ctx context.Context, locks []*Lock, m manner) (context.Context, error) {
	held := ctx
	var entered []entry
	for i, l := range locks {
		if slices.ContainsFunc(entered, func(e entry) bool { return e.id == l.id() }) {
			continue
		}
		h, err := l.sameLease(held, entered)
		if h == nil && err == nil {
			h, err = l.acquire(held, m)
		}
		if err != nil {
			if err = wrapOn("acquire", l.key, err); i > 0 {
				err = errors.Join(err, exitAll(held, locks[:i]))
			}
			return ctx, err
		}
		entered = append(entered, entry{l.id(), h})
		held = attach(held, l.id(), h, len(entered))
	}
	return held, nil
}

// sameLease returns the hold that another Client has just taken on l's Lease, if there is one. Two Clients may
// or may not reach one cluster, so only a read can tell whether their keys name the same Lease.
func (l *Lock) sameLease(ctx context.Context, entered []entry) (*hold, error) {
	for _, e := range entered {
		if e.id.key != l.key {
			continue
		}
		v, err := l.client.lease(l.key, *l.settings).Read(ctx)
		if err != nil {
			return nil, err
		}
		if _, same := v.Find(e.hold.place.Hold()); same {
			return e.hold, nil
		}
	}
	return nil, nil
}

// releaseAll is every Release.
func releaseAll(ctx context.Context, locks []*Lock) error {
	if err := checkLocks(ctx, locks); err != nil {
		return failure("release", err)
	}
	return raise(exitAll(ctx, locks))
}

// exitAll counts down once on each distinct hold, the last first.
func exitAll(ctx context.Context, locks []*Lock) error {
	var errs []error
	for i, l := range slices.Backward(locks) {
		h := l.owned(ctx)
		if !slices.ContainsFunc(locks[:i], func(earlier *Lock) bool { return earlier.key == l.key && earlier.owned(ctx) == h }) {
			errs = append(errs, wrapOn("release", l.key, l.release(ctx)))
		}
	}
	if len(errs) == 1 {
		return errs[0]
	}
	return errors.Join(errs...)
}
