package acquire

import (
	"cmp"
	"container/list"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/testhook"
	"github.com/leaselock/leaselock/internal/txn"
)

// Lines orders one Client's callers, key by key. Only the one at the front of a line waits at the server.
// Its zero value is ready to use.
type Lines struct {
	// Tracker, if set, is told of each Tenure.
	Tracker testhook.Tracker

	mu      sync.Mutex
	byKey   map[types.NamespacedName]*line // only the keys in use
	working int                            // how much work is going on in the background
	flushes []*flush

	// slot is the queue slot that this Client had last, plus one. Clients that each keep to their own do not
	// collide, however old their view of the queue.
	slot atomic.Int32
}

type line struct {
	waiting list.List       // of *Place, by their Arrival
	front   *Place          // the one that contends, if any
	inside  []*Tenure       // granted and not yet released, even if lost
	blocker *record.Blocker // what last kept the front out

	// Shares that only try go to the server one at a time, since each admission would fail the others' writes.
	tries  int
	trying *semaphore.Weighted
	tried  *txn.Result // the Lease as the last of them left it, which may be too large for the Client's memory
}

// with changes key's line, and then lets the next in line go if it can.
func (ls *Lines) with(key types.NamespacedName, change func(*line)) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	l := ls.byKey[key]
	if l == nil {
		if ls.byKey == nil {
			ls.byKey = map[types.NamespacedName]*line{}
		}
		l = new(line)
		ls.byKey[key] = l
	}
	change(l)
	l.advance()
	ls.tellFlushesLocked()
	if l.tries == 0 {
		l.tried = nil
	}
	if !l.hasWaiters() && len(l.inside) == 0 && l.tries == 0 {
		delete(ls.byKey, key)
	}
	if len(ls.byKey) == 0 {
		ls.byKey = nil // A map never shrinks.
	}
}

func (l *line) advance() {
	next := l.first()
	switch {
	case next == nil || l.front != nil:
	case l.parked() != nil:
		l.unpark(l.parked(), next)
	case l.clearFor(next):
		l.toFront(next)
		next.wake()
	}
}

func (l *line) hasWaiters() bool { return l.front != nil || l.waiting.Len() > 0 }

func (l *line) first() *Place {
	if e := l.waiting.Front(); e != nil {
		return e.Value.(*Place)
	}
	return nil
}

// insert puts p behind all who arrived before it.
func (l *line) insert(p *Place) {
	for e := l.waiting.Back(); e != nil; e = e.Prev() {
		if e.Value.(*Place).arrival <= p.arrival {
			p.queued = l.waiting.InsertAfter(p, e)
			return
		}
	}
	p.queued = l.waiting.PushFront(p)
}

func (l *line) remove(p *Place) {
	l.waiting.Remove(p.queued)
	p.queued = nil
}

func (l *line) toFront(p *Place) {
	l.remove(p)
	l.front = p.prepare()
}

// clearFor reports whether p may go to the server. Behind the Client's own shares it may, so that it stands
// in the Lease's queue in its order of arrival. But one turn is offered at a time, so that turns do not fill
// a semaphore faster than workers take them up.
func (l *line) clearFor(p *Place) bool {
	if p.forTurn && slices.ContainsFunc(l.inside, func(t *Tenure) bool { return t.state == offered }) {
		return false
	}
	return l.admits(p.req.Limit, nil) || !p.cautious && l.inside[0].terms.Limit != record.Exclusive
}

// admits applies the rule of admission to the Client's own Tenures, but for one that is being replaced. They
// count until they are released, so a hold that is lost still keeps the other goroutines out.
func (l *line) admits(limit int, replaced *Tenure) bool {
	limits := []int{limit}
	for _, t := range l.inside {
		if t != replaced {
			limits = append(limits, t.terms.Limit)
		}
	}
	return record.Fits(limits)
}

func (l *line) drop(t *Tenure) {
	l.inside = slices.DeleteFunc(l.inside, func(other *Tenure) bool { return other == t })
}

// Blocker returns what keeps the Client's callers from key, as far as it knows. It reports false if nobody of
// the Client waits for key or has it.
func (ls *Lines) Blocker(key types.NamespacedName) (b record.Blocker, known bool) {
	ls.with(key, func(l *line) {
		if l.blocker != nil {
			b, known = *l.blocker, true
		} else {
			b, known = l.firstWaiter()
		}
	})
	return b, known
}

// FirstWaiter describes the first of the Client's callers who wait for key, if any do.
func (ls *Lines) FirstWaiter(key types.NamespacedName) (b record.Blocker, waits bool) {
	ls.with(key, func(l *line) { b, waits = l.firstWaiter() })
	return b, waits
}

func (l *line) firstWaiter() (b record.Blocker, waits bool) {
	p := cmp.Or(l.front, l.first())
	if p == nil {
		return b, false
	}
	return record.Blocker{Name: p.req.Identity, Reason: p.req.Reason}, true
}

// Refusal returns the error for a caller whom the Client's own line keeps out.
func (r *Request) Refusal() error {
	b, known := r.Lines.Blocker(r.Lease.Key)
	if !known {
		b.Name = r.Identity
	}
	return r.Refuse(r.Lease.Key, b)
}

// uses reports whether holder is one of the Client's own, and still contends for key or has it.
func (ls *Lines) uses(key types.NamespacedName, holder string) (used bool) {
	ls.with(key, func(l *line) {
		used = l.front != nil && l.front.hold.Holder == holder ||
			slices.ContainsFunc(l.inside, func(t *Tenure) bool { return t.hold.Holder == holder })
	})
	return used
}
