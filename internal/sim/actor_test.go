package sim_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/leaselock/leaselock"
)

// An actor is one goroutine of a process.
type actor struct {
	*process
	name string
	dice *dice
}

func (a *actor) note(began int64, key string, err error) {
	a.record(began, step{actor: a.name, key: key, kind: remark, text: fmt.Sprint(err)})
}

// act works at random until the faults stop, and then asks once more for each lock.
func (a *actor) act() {
	for !a.calm() && a.alive.Err() == nil {
		if key := a.keys[a.dice.below(len(a.keys))]; a.dice.oneIn(5) {
			a.claim(key)
		} else {
			a.lock(key)
		}
		time.Sleep(a.dice.upTo(time.Second))
	}
	for _, key := range a.keys {
		a.lock(key)
	}
}

func (a *actor) workTime() time.Duration {
	if !a.calm() && a.dice.oneIn(5) {
		return a.dice.upTo(maxDelay)
	}
	return a.dice.upTo(50 * time.Millisecond)
}

func (a *actor) lock(key string) {
	ctx, cancel := context.WithCancel(a.alive)
	defer cancel()
	l, calm := a.locks[key], a.calm()
	acquire := l.Acquire
	switch choice := a.dice.below(6); {
	case calm:
	case choice == 0:
		acquire = l.TryAcquire
	case choice == 1: // During the wait, or during the hold.
		defer time.AfterFunc(a.dice.upTo(2*time.Second), cancel).Stop()
	case choice == 2: // While a write is in flight.
		defer time.AfterFunc(a.dice.upTo(20*time.Millisecond), cancel).Stop()
	}
	began := a.tick()
	held, err := acquire(ctx)
	if err != nil {
		a.note(began, key, err)
		// The only deadline is the bound within which all must be served.
		if errors.Is(ctx.Err(), context.DeadlineExceeded) || calm && ctx.Err() == nil {
			a.violate(a.name + " was not served: " + err.Error())
		}
		return
	}
	a.totals.holds.Add(1)
	s := &section{actor: a, l: l, key: key, held: held}
	s.id = a.begin(a.name, key, func() bool { return held.Err() == nil })
	s.report(began, acquired, nil)
	s.run()
}

// section is an actor's time inside a lock.
type section struct {
	*actor
	l    *leaselock.Lock
	key  string
	held context.Context //nolint:containedctx // It is the hold.
	id   int

	lastGood atomic.Int64 // the tick at which the last call that found the hold good began
	endOnce  sync.Once
}

func (s *section) report(began int64, k kind, err error) {
	token, _ := leaselock.Token(s.held)
	if errors.Is(err, leaselock.ErrLost) {
		s.end()
		k = toldLost
	} else {
		s.lastGood.Store(began)
	}
	s.record(began, step{actor: s.name, key: s.key, kind: k, hold: s.id, token: token, depth: leaselock.Depth(s.held), text: fmt.Sprint(err)})
}

// end records the loss of the hold. If the caller's own cancellation hid the signal, all that is known is
// that it came after the hold was last found good.
func (s *section) end() {
	s.endOnce.Do(func() {
		s.totals.losses.Add(1)
		began := s.lastGood.Load()
		if errors.Is(context.Cause(s.held), leaselock.ErrLost) {
			began = s.tick()
		}
		s.record(began, step{actor: s.name, key: s.key, kind: ended, hold: s.id})
	})
}

func (s *section) run() {
	context.AfterFunc(s.held, func() {
		if errors.Is(context.Cause(s.held), leaselock.ErrLost) {
			s.end()
		}
	})
	depth := 1
	for range s.dice.below(3) {
		began := s.tick()
		if _, err := s.l.Acquire(s.held); err == nil || errors.Is(err, leaselock.ErrLost) {
			s.report(began, reentered, err)
			if err == nil {
				depth++
			}
		} else {
			s.note(began, s.key, err)
		}
	}
	time.Sleep(s.workTime()) // It winds down slowly, whatever the context says.
	for range depth {
		began := s.tick()
		s.report(began, released, s.l.Release(s.held))
	}
	if s.held.Err() == nil {
		s.violate(s.name + "'s context outlived its last Release")
	}
	if began := s.tick(); s.dice.oneIn(10) {
		err := s.l.Release(s.held)
		if s.report(began, toldNone, err); !errors.Is(err, leaselock.ErrNotHeld) {
			s.violate(fmt.Sprint(s.name, "'s extra Release returned ", err))
		}
	}
}

// claim counts on its Claim for as long as Status.Expires allows.
func (a *actor) claim(key string) {
	ctx, ttl, began := a.alive, leaselock.WithTTL(a.ttl), a.tick()
	status, err := a.client.Claim(ctx, leaseKey(key), a.name, ttl)
	if err != nil || !time.Now().Before(status.Expires) {
		a.note(began, key, err)
		return
	}
	for extensions := a.dice.below(3); err == nil && time.Now().Before(status.Expires); extensions-- {
		a.totals.claims.Add(1)
		var over atomic.Bool
		expires := status.Expires
		id := a.begin(a.name, key, func() bool { return !over.Load() && time.Now().Before(expires) })
		a.record(began, step{actor: a.name, key: key, kind: claimed, hold: id})
		began = a.tick()
		time.Sleep(min(a.workTime(), time.Until(expires)-time.Microsecond))
		over.Store(true)
		a.record(a.tick(), step{actor: a.name, key: key, kind: ended, hold: id})
		if extensions == 0 {
			break
		}
		status, err = a.client.Extend(ctx, leaseKey(key), a.name, ttl)
	}
	if began = a.tick(); !a.dice.oneIn(8) { // Else it is left to expire.
		a.note(began, key, a.client.Unclaim(ctx, leaseKey(key), a.name, a.sometimes(leaselock.WithDeleteOnRelease())...))
	}
}

func (p *process) sometimes(opts ...leaselock.Option) (chosen []leaselock.Option) {
	for _, opt := range opts {
		if p.net.dice.oneIn(3) {
			chosen = append(chosen, opt)
		}
	}
	return chosen
}
