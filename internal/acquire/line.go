// Package acquire gets a caller in: first to the front of its Client's line, then onto the Lease.
package acquire

import (
	"container/list"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

// A Request is all that getting in needs. Its functions are called outside every mutex.
type Request struct {
	Lease           txn.Lease
	Hold            record.Hold
	DeleteOnRelease bool

	// Refuse returns the caller's error for being kept out.
	Refuse func(record.Blocker) error
	// OnUnreachable hears that a waiter has failed to reach the server, and will go on trying.
	OnUnreachable func(error)
}

// A Grant is a hold that the caller has been given.
type Grant struct {
	txn.View                   // its Sent is where the hold's validity counts from
	Displaced []record.Holding // the expired holds that it took over from
}

// Lines orders one Client's goroutines, key by key. Only the one at the front of a line waits at the server.
// Its zero value is ready to use.
type Lines struct {
	mu    sync.Mutex
	byKey map[types.NamespacedName]*line // only the keys in use

	// slot is the queue slot that this Client had last, plus one. Clients that each keep to their own do not
	// collide, however old their view of the queue.
	slot atomic.Int32
}

type line struct {
	waiting list.List       // of *Place, first come, first served
	front   *Place          // the one that contends, if any
	inside  []*Place        // granted and not yet released, even if lost
	blocker *record.Blocker // what last kept the front out
}

// A Place is one caller's place in a line, from its arrival until it leaves.
type Place struct {
	lines *Lines
	req   Request
	wake  func() // called under the mutex when it comes to the front, and must not block

	// Lines.mu guards these.
	queued    *list.Element
	cancelled bool
	cautious  bool        // it waits for the Client's own shares, which the server no longer counts
	inherited *txn.Result // how the release before it ended, which may have handed it the Lease
}

// Enqueue takes a place at the back of the line. wake is called once it is at the front, and must not block.
// Then the caller must call Contend. Until then it may Cancel.
func (ls *Lines) Enqueue(req Request, wake func()) *Place {
	p := &Place{lines: ls, req: req, wake: wake}
	p.with(func(l *line) { p.queued = l.waiting.PushBack(p) })
	return p
}

// with changes p's line, and then lets the next in line go if it can.
func (p *Place) with(change func(*line)) {
	ls, key := p.lines, p.req.Lease.Key
	ls.mu.Lock()
	defer ls.mu.Unlock()
	l := ls.byKey[key]
	if l == nil {
		if l = new(line); ls.byKey == nil {
			ls.byKey = map[types.NamespacedName]*line{}
		}
		ls.byKey[key] = l
	}
	change(l)
	if next := l.first(); next != nil && l.front == nil && l.clearFor(next) {
		l.toFront(next)
		next.wake()
	}
	if l.front == nil && len(l.inside) == 0 && l.waiting.Len() == 0 {
		if delete(ls.byKey, key); len(ls.byKey) == 0 {
			ls.byKey = nil // A map never shrinks.
		}
	}
}

func (l *line) first() *Place {
	if e := l.waiting.Front(); e != nil {
		return e.Value.(*Place)
	}
	return nil
}

func (l *line) toFront(p *Place) {
	l.waiting.Remove(p.queued)
	l.front, p.queued = p, nil
}

// clearFor reports whether p may go to the server. Behind the Client's own shares it may, so that it stands
// in the Lease's queue in its order of arrival.
func (l *line) clearFor(p *Place) bool {
	return l.admits(p) || !p.cautious && l.inside[0].req.Hold.Limit != record.Exclusive
}

// admits applies the rule of admission to the Client's own holders. They count until they have released, so
// a hold that is lost still keeps the other goroutines out.
func (l *line) admits(p *Place) bool {
	limits := []int{p.req.Hold.Limit}
	for _, other := range l.inside {
		limits = append(limits, other.req.Hold.Limit)
	}
	return record.Fits(limits)
}

// Blocker returns what keeps p out, as far as the Client knows.
func (p *Place) Blocker() (b record.Blocker) {
	p.with(func(l *line) {
		switch {
		case l.blocker != nil:
			b = *l.blocker
		case l.front != nil:
			b = l.front.asBlocker()
		default:
			b = p.asBlocker()
		}
	})
	return b
}

// Inside reports whether holder is one of the Client's own, and has not released yet.
func (p *Place) Inside(holder string) (inside bool) {
	p.with(func(l *line) {
		inside = slices.ContainsFunc(l.inside, func(other *Place) bool { return other.req.Hold.Holder == holder })
	})
	return inside
}

func (p *Place) asBlocker() record.Blocker {
	h := p.req.Hold
	return record.Holding{Kind: h.Kind, Holder: h.Holder, Reason: h.Reason}.Blocking(0)
}

// enter counts p as inside, if the Client's own holders leave room.
func (p *Place) enter(g Grant) (entered bool) {
	p.with(func(l *line) {
		if entered = l.admits(p); entered {
			l.letIn(p, g)
		}
	})
	return entered
}

func (l *line) letIn(p *Place, g Grant) {
	own, _ := g.Find(p.req.Hold)
	blocker := own.Blocking(p.req.Hold.TTL)
	l.inside, l.blocker = append(l.inside, p), &blocker
	if l.front == p {
		l.front = nil
	}
}

// Cancel leaves the line, unless p has come to the front already. Then it reports false. It may be
// called more than once.
func (p *Place) Cancel() (cancelled bool) {
	p.with(func(l *line) {
		if p.queued != nil {
			l.waiting.Remove(p.queued)
			p.queued, p.cancelled = nil, true
		}
		cancelled = p.cancelled
	})
	return cancelled
}

// Leave gives up p's place at the front or inside.
func (p *Place) Leave() { p.with(p.leaveLocked) }

func (p *Place) leaveLocked(l *line) {
	if l.front == p {
		l.front = nil
	}
	l.inside = slices.DeleteFunc(l.inside, func(other *Place) bool { return other == p })
}

// Exit leaves the line, and calls release to take the hold off the Lease. release is given the hold that
// the next goroutine waits for, if that can be handed over, and is told whether anyone else is in the line.
func (p *Place) Exit(release func(next *record.Hold, crowded bool) (txn.Result, error)) error {
	var (
		heir    *Place
		next    *record.Hold
		crowded bool
	)
	p.with(func(l *line) {
		crowded = l.waiting.Len() > 0 || l.front != nil
		if p.req.Hold.Limit != record.Exclusive {
			p.leaveLocked(l) // The front may be granted this permit before the reply to its release is back.
		} else if first := l.first(); first != nil && l.front == nil && first.req.Hold.Limit == record.Exclusive {
			heir, next = first, &first.req.Hold
			l.toFront(heir)
		}
	})
	res, err := release(next, crowded)
	p.with(func(l *line) {
		if p.leaveLocked(l); heir != nil {
			heir.inherited = &res
			heir.wake()
		}
	})
	return err
}

// Busy reports whether any goroutine of the Client waits for key.
func (ls *Lines) Busy(key types.NamespacedName) bool {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	l := ls.byKey[key]
	return l != nil && (l.front != nil || l.waiting.Len() > 0)
}

// Acquire waits until it has a Grant. The caller must Exit the Place that it returns. onArrival is given
// that Place before the wait begins.
func (ls *Lines) Acquire(ctx context.Context, req Request, onArrival func(*Place)) (*Place, Grant, error) {
	if ctx.Err() != nil {
		return nil, Grant{}, txn.Interrupted(ctx, nil)
	}
	atFront := make(chan struct{}, 1)
	p := ls.Enqueue(req, func() { atFront <- struct{}{} })
	onArrival(p)
	if err := p.awaitFront(ctx, atFront); err != nil {
		return nil, Grant{}, err
	}
	g, err := p.Contend(ctx)
	return p, g, err
}

// awaitFront returns an error only once p has left the line, or has been left to a goroutine that will.
func (p *Place) awaitFront(ctx context.Context, atFront <-chan struct{}) error {
	select {
	case <-atFront:
		return nil
	case <-ctx.Done():
	}
	err := txn.Interrupted(ctx, p.req.Refuse(p.Blocker()))
	if p.Cancel() {
		return err
	}
	// It may be getting the Lease this moment, and must then pass that on.
	inBackground(lingerTime+withdrawTime, func() {
		<-atFront
		_, _ = p.Contend(ctx)
	})
	return err
}

// inBackground runs f, and waits for it for this long at most.
func inBackground(patience time.Duration, f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	select {
	case <-done:
	case <-time.After(patience):
	}
}

// Contend gets the Lease for the Place at the front. If it fails, the Place has left the line.
func (p *Place) Contend(ctx context.Context) (Grant, error) {
	for {
		c := newContender(ctx, p)
		g, err := c.wait(ctx)
		if err == nil && p.enter(g) {
			return g, nil
		}
		if c.withdraw(ctx); err != nil {
			p.Leave()
			return Grant{}, err
		}
		// The server has let it in beside a share of this Client that is lost, but not yet released.
		atFront := make(chan struct{}, 1)
		p.with(func(l *line) {
			p.req.Hold = c.successor(ctx)
			p.cautious, p.inherited, p.wake = true, nil, func() { atFront <- struct{}{} }
			l.front, p.queued = nil, l.waiting.PushFront(p)
		})
		if err := p.awaitFront(ctx, atFront); err != nil {
			return Grant{}, err
		}
	}
}

// Hold returns the hold that p asks for, or has.
func (p *Place) Hold() record.Hold { return p.req.Hold }
