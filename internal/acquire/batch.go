package acquire

import (
	"context"
	"time"

	"github.com/leaselock/leaselock/internal/txn"
)

// A batch is a Tenure that several holds pass through. Between two of them it is parked, for the next caller who
// wants the same terms.

// idleShare is the part of a batch's length for which it is kept with nobody inside.
const idleShare = 10

// Batched reports whether other holds may use the Tenure too, so long as nobody reads its token.
func (t *Tenure) Batched() bool { return t.terms.Batch > 0 }

// park keeps a Tenure that the caller has taken for the next caller, if its batch goes on.
func (t *Tenure) park(ctx context.Context) (parks bool) {
	if !t.Batched() || t.tokenSpent || t.Err() != nil {
		return false
	}
	othersWait := len(t.Last().Queue().Entries) > 0
	t.with(func(l *line) {
		if next := l.first(); next != nil {
			parks = l.front == nil && t.serves(next.req.Terms)
		} else {
			// The pause is for a caller who comes back. Once a backlog is served, it would only hold other Clients up.
			parks = l.front == nil && t.serves(t.terms) && (!t.backlog || !othersWait)
		}
		if parks {
			t.state = parked
			t.idle = time.AfterFunc(min(t.terms.Batch/idleShare, time.Until(t.batchEnds)), func() { t.PassOn(ctx) })
		}
	})
	return parks
}

// serves reports whether a hold on these terms may begin in t's batch. The caller has Lines.mu.
func (t *Tenure) serves(terms Terms) bool {
	return time.Now().Before(t.batchEnds) && t.terms.equal(terms)
}

// Pin keeps a turn from ending with its batch, since its request needs time for other Leases too.
func (t *Tenure) Pin() { t.with(func(*line) { t.stopIdleLocked() }) }

func (t *Tenure) stopIdleLocked() {
	if t.idle != nil {
		t.idle.Stop()
	}
}

// parked returns the line's parked batch, or nil.
func (l *line) parked() *Tenure {
	if len(l.inside) == 1 && l.inside[0].state == parked {
		return l.inside[0]
	}
	return nil
}

// unpark gives a parked batch to the next in line, or ends it if it cannot serve that one.
func (l *line) unpark(t *Tenure, next *Place) {
	switch {
	case !t.serves(next.req.Terms):
		t.passOnLocked(t.Context())
		return
	case next.forTurn:
		t.state = offered // Nobody is inside yet, so it stays on its timer.
	default:
		t.takeLocked()
	}
	l.remove(next)
	next.given, t.caller, t.backlog = t, next.caller, true
	next.wake()
}

// joinBatch takes the key's parked batch, if that is on r's terms. It ends any other, so that a batch with
// nobody inside never refuses its own Client.
func (r *Request) joinBatch(ctx context.Context) *Tenure {
	var t *Tenure
	r.Lines.with(r.Lease.Key, func(l *line) {
		if batch := l.parked(); batch != nil && batch.serves(r.Terms) {
			batch.takeLocked()
			t = batch
		}
	})
	if t != nil && t.Err() == nil {
		return t
	}
	if t != nil {
		t.Keep()
		t.PassOn(ctx)
	}
	r.EndBatch(ctx)
	return nil
}

// EndBatch ends the key's batch if nobody is inside it or waits, and returns once that has been released.
func (r *Request) EndBatch(ctx context.Context) {
	var released <-chan struct{}
	r.Lines.with(r.Lease.Key, func(l *line) {
		if batch := l.parked(); batch != nil {
			batch.passOnLocked(ctx)
		}
		if len(l.inside) == 1 && l.inside[0].Batched() && !l.hasWaiters() {
			released = l.inside[0].passedOn
		}
	})
	if released == nil {
		return
	}
	select {
	case <-released:
	case <-ctx.Done():
	case <-time.After(txn.RequestTimeout):
	}
}
