package sim_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock"
)

// An actor is one goroutine of a process.
type actor struct {
	*process
	name string
	dice *dice
	ctx  context.Context //nolint:containedctx // It ends at a crash, and seeds the library.
}

func (a *actor) note(began int64, key string, err error) {
	a.record(began, step{actor: a.name, key: key, kind: remark, text: fmt.Sprint(err)})
}

// act works at random until the faults stop, and then asks once more for each lock.
func (a *actor) act() {
	for a.rest(); !a.calm() && a.ctx.Err() == nil; a.rest() {
		a.work(a.keys[a.dice.below(len(a.keys))])
	}
	for _, key := range a.keys {
		if a.client != nil && a.dice.oneIn(3) {
			a.reconcile(key)
		} else {
			a.lock(key)
		}
	}
}

// rest waits for the next piece of work. In bursts all actors come at once, so that the Lease is handed on.
func (a *actor) rest() {
	if a.bursts {
		time.Sleep(a.pause - time.Since(a.start)%a.pause + a.dice.upTo(30*time.Millisecond))
	} else {
		time.Sleep(a.dice.upTo(a.pause))
	}
}

func (a *actor) work(key string) {
	switch choice := a.dice.below(12); {
	case a.client == nil:
		a.lock(key)
	case choice < 2:
		a.claim(key)
	case choice == 2:
		a.reconcile(key)
	case choice == 3:
		a.lockAll()
	case choice == 4 && a.sharedCount[key] != nil:
		a.shareCount(key)
	case choice >= 9 && a.batched[key] != nil:
		a.batch(key)
	case choice < 9 && choice > 4 && a.hazards.names:
		a.useNames()
	default:
		a.lock(key)
	}
}

func (a *actor) workTime() time.Duration {
	if !a.calm() && (a.dice.oneIn(a.quickHolds) || a.net.isCut()) {
		return a.dice.upTo(maxDelay)
	}
	return a.dice.upTo(50 * time.Millisecond)
}

// failed notes an Acquire's error. The only deadline is the bound within which all must be served.
func (a *actor) failed(ctx context.Context, began int64, key string, calm bool, err error) {
	a.note(began, key, err)
	if errors.Is(ctx.Err(), context.DeadlineExceeded) || calm && ctx.Err() == nil {
		a.violate(a.name + " was not served: " + err.Error())
	}
}

func (a *actor) lock(key string) {
	ctx, cancel := context.WithCancel(a.ctx)
	defer cancel()
	l, calm := a.pick(key), a.calm()
	acquire := l.Acquire
	switch choice := a.dice.below(8); {
	case calm:
	case choice == 0:
		acquire = l.TryAcquire
	case choice == 1: // During the wait, or during the hold.
		defer time.AfterFunc(a.dice.upTo(2*time.Second), cancel).Stop()
	case choice == 2: // While a write is in flight, or a hand-over.
		defer time.AfterFunc(a.dice.upTo(100*time.Millisecond), cancel).Stop()
	}
	began := a.tick()
	held, err := acquire(ctx)
	if err != nil {
		a.failed(ctx, began, key, calm, err)
		return
	}
	a.enter(held, began, key, l)
}

func (a *actor) pick(key string) limited { return a.locks[key][a.dice.below(len(a.locks[key]))] }

func (a *actor) grantIn(held context.Context, l limited) grant {
	g := grant{limit: l.limit}
	if present, ok := l.Locker.(*leaselock.Lock); ok {
		g.token, _ = present.Token(held)
		g.slot, _ = present.Slot(held)
	} else {
		g.token, _ = a.api.Token(held)
		if l.limit > 0 {
			g.slot, _ = a.api.Slot(held, l.Locker)
		}
	}
	return g
}

func (a *actor) enter(held context.Context, began int64, key string, l limited) {
	a.totals.holds.Add(1)
	s := &section{actor: a, l: l, key: key, held: held}
	s.id = a.begin(a.name, key, a.grantIn(held, l), func() bool { return held.Err() == nil })
	s.report(began, acquired, nil)
	s.run()
}

// briefly holds a Locker that porcupine's model does not cover, and checks that nobody is in its way.
func (a *actor) briefly(l leaselock.Locker, parts map[string]limited) {
	began := a.tick()
	held, err := l.Acquire(a.ctx)
	if err != nil {
		a.failed(a.ctx, began, "", false, err)
		return
	}
	var over atomic.Bool
	for key, part := range parts {
		a.begin(a.name, key, a.grantIn(held, part), func() bool { return !over.Load() && held.Err() == nil })
	}
	time.Sleep(a.workTime())
	over.Store(true)
	a.note(began, fmt.Sprint("briefly ", len(parts)), l.Release(held))
}

// batch takes a batched Lock several times running. Only some holds read their token.
func (a *actor) batch(key string) {
	l := a.batched[key]
	for n := 1 + a.dice.below(6); n > 0 && !a.calm(); n-- {
		began := a.tick()
		held, err := l.Acquire(a.ctx)
		if err != nil {
			a.failed(a.ctx, began, key, false, err)
			return
		}
		a.totals.batched.Add(1)
		if a.dice.oneIn(3) {
			a.enter(held, began, key, limited{Locker: l})
			continue
		}
		a.begin(a.name, key, grant{}, func() bool { return held.Err() == nil })
		time.Sleep(a.workTime())
		a.note(began, key, l.Release(held))
		if _, has := l.Token(held); has {
			a.violate(a.name + " has a token after a hold that did not read it")
		}
	}
}

func (a *actor) shareCount(key string) {
	a.briefly(a.sharedCount[key], map[string]limited{key: {Locker: a.sharedCount[key]}})
}

func (a *actor) lockAll() {
	parts, locks := map[string]limited{}, make([]*leaselock.Lock, len(a.keys))
	first := a.dice.below(len(locks))
	for i, key := range a.keys {
		parts[key] = a.pick(key)
		locks[(first+i)%len(locks)] = parts[key].Locker.(*leaselock.Lock)
	}
	a.briefly(leaselock.All(locks...), parts)
}

// bell is a work queue for one request.
type bell struct {
	workqueue.TypedRateLimitingInterface[reconcile.Request]
	rung chan struct{}
}

func (b bell) Add(reconcile.Request) {
	select {
	case b.rung <- struct{}{}:
	default:
	}
}

// reconcile is a controller with one request, which may be slow to pick up its turn, or be deleted.
func (a *actor) reconcile(key string) {
	ctx, stop := context.WithCancel(a.ctx)
	defer stop()
	waits, queue, l, calm := leaselock.NewWaitlist(), bell{rung: make(chan struct{}, 1)}, a.pick(key), a.calm()
	began := a.tick() // A turn has its token from its grant, which comes before the reconcile that uses it.
	r := waits.Wrap(reconcile.Func(func(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
		if !a.calm() && a.dice.oneIn(8) {
			return reconcile.Result{}, nil
		}
		held, err := l.TryAcquire(ctx)
		if err == nil {
			a.enter(held, began, key, l)
		}
		return reconcile.Result{}, err
	}))
	err := waits.Start(ctx, queue)
	for err == nil {
		var result reconcile.Result
		if result, err = r.Reconcile(ctx, reconcile.Request{}); err != nil {
			break
		}
		if result.RequeueAfter == 0 {
			return
		}
		select { // The requeue is left out: the turn alone must bring the request back.
		case <-queue.rung:
			a.totals.turns.Add(1)
			time.Sleep(a.workTime() / 2)
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	a.failed(ctx, began, key, calm, err)
}

// section is an actor's time inside a lock.
type section struct {
	*actor
	l    limited
	key  string
	held context.Context //nolint:containedctx // It is the hold.
	id   int

	lastGood atomic.Int64 // the tick at which the last call that found the hold good began
	endOnce  sync.Once
}

func (s *section) report(began int64, k kind, err error) {
	if errors.Is(err, s.api.ErrLost) {
		s.end()
		k = toldLost
	} else {
		s.lastGood.Store(began)
	}
	s.record(began, step{
		actor: s.name, key: s.key, kind: k, hold: s.id, grant: s.grantIn(s.held, s.l), depth: s.api.Depth(s.held),
		text: fmt.Sprint(err),
	})
}

// end records the loss of the hold. If the caller's own cancellation hid the signal, all that is known is
// that it came after the hold was last found good.
func (s *section) end() {
	s.endOnce.Do(func() {
		s.totals.losses.Add(1)
		began := s.lastGood.Load()
		if errors.Is(context.Cause(s.held), s.api.ErrLost) {
			began = s.tick()
		}
		s.record(began, step{actor: s.name, key: s.key, kind: ended, hold: s.id})
	})
}

func (s *section) run() {
	context.AfterFunc(s.held, func() {
		if errors.Is(context.Cause(s.held), s.api.ErrLost) {
			s.end()
		}
	})
	depth := 1
	for range max(s.dice.below(5)-2, 0) {
		began := s.tick()
		if _, err := s.l.Acquire(s.held); err == nil || errors.Is(err, s.api.ErrLost) {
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
		s.report(began, toldNone, err)
		if !errors.Is(err, s.api.ErrNotHeld) {
			s.violate(fmt.Sprint(s.name, "'s extra Release returned ", err))
		}
	}
}
