package acquire

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/leaselock/leaselock/internal/queue"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/session"
	"github.com/leaselock/leaselock/internal/txn"
)

// A Tenure is the time for which a Client has a Lease, from the grant to the release. Whether code is inside
// is another matter: a turn is a Tenure that nobody has entered yet, and a batch is one that several holds
// pass through.
type Tenure struct {
	*session.Session
	req     *Request
	terms   Terms
	hold    record.Hold
	untrack func()

	// Only whoever has taken the Tenure uses these.
	abandoned  string // whose expired hold it took over from, until code has been told
	told       string // what abandoned was, once code has been told
	tokenSpent bool   // so the next hold needs a grant of its own

	// Lines.mu guards these.
	state     state
	caller    context.Context //nolint:containedctx // It ends when the caller that it was offered to gives up.
	backlog   bool            // its batch has been passed to a caller who was waiting
	batchEnds time.Time       // after which no hold may begin in its batch
	idle      *time.Timer     // ends a batch that nobody is inside
	passedOn  chan struct{}   // closed once it has been released in the background
}

type state int

const (
	taken   state = iota // code is inside, or about to be
	offered              // a turn that waits for a worker
	kept                 // a turn that its request is keeping
	parked               // a batch between two holds
	leaving
)

// settle turns a grant into a Tenure, in the place of replaced unless that is nil. It returns nil if the
// Client's own Tenures leave no room.
func (p *Place) settle(ctx context.Context, g Grant, replaced *Tenure) *Tenure {
	t := &Tenure{req: p.req, terms: p.terms(), hold: *p.hold, untrack: func() {}, caller: p.caller}
	t.batchEnds = time.Now().Add(t.terms.Batch)
	t.Session = session.New(ctx, session.Config{
		Lease: p.req.Lease, Hold: *p.hold, KeepAlive: t.terms.KeepAlive, DeleteOnRelease: t.terms.DeleteOnRelease,
	}, g.View)
	if p.forTurn {
		t.state = offered
	}
	switch {
	case len(g.Displaced) > 0:
		t.abandoned = g.Displaced[0].Name()
	case replaced != nil:
		t.abandoned, t.told = replaced.abandoned, replaced.told
	default:
		t.abandoned = g.Abandoned()
	}
	if tracker := p.req.Lines.Tracker; tracker != nil {
		t.untrack = tracker.Track(p.req.Lease.Key, t)
	}

	var admitted bool
	p.with(func(l *line) {
		admitted = l.admits(p.hold.Limit, replaced)
		if !admitted {
			return
		}
		own, _ := g.Find(*p.hold)
		blocker := own.Blocking(p.hold.TTL)
		if replaced != nil {
			t.batchEnds = replaced.batchEnds
			l.drop(replaced)
		}
		l.inside, l.blocker = append(l.inside, t), &blocker
		if l.front == p {
			l.front = nil
		}
	})
	if !admitted {
		t.untrack()
		return nil
	}
	t.Start()
	p.req.Observer.TookOver(ctx, g.Record, t.terms.Identity, g.Displaced)
	return t
}

func (t *Tenure) with(change func(*line)) { t.req.Lines.with(t.req.Lease.Key, change) }

// ID returns the ID of the Lease.
func (t *Tenure) ID() ID { return t.req.ID() }

// Hold returns the hold that the Tenure has on the Lease.
func (t *Tenure) Hold() record.Hold { return t.hold }

// Abandoned returns the dead holder whose work may be half done, or "".
func (t *Tenure) Abandoned() string { return t.abandoned }

// Window returns how long the Tenure may be kept with nobody inside.
func (t *Tenure) Window() time.Duration { return t.hold.Margin() }

// Used records that code has run inside, and whether that knows the token.
func (t *Tenure) Used(tokenSpent bool) {
	t.told = cmp.Or(t.abandoned, t.told)
	t.abandoned = ""
	t.tokenSpent = tokenSpent
}

// Taken reports whether code is inside. It implements testhook.Tenure.
func (t *Tenure) Taken() (inside bool) {
	t.with(func(*line) { inside = t.state == taken })
	return inside
}

// Break ends the Tenure as lost. It implements testhook.Tenure.
func (t *Tenure) Break() { t.Lose(session.ErrTaken) }

// moveTo changes the state if it is one of from, and reports whether it was.
func (t *Tenure) moveTo(to state, from ...state) (moved bool) {
	t.with(func(*line) {
		moved = slices.Contains(from, t.state)
		if moved {
			t.state = to
		}
	})
	return moved
}

// Keep makes a turn of a Tenure that the caller has taken.
func (t *Tenure) Keep() { t.moveTo(kept, taken) }

// Notice says that a turn no longer waits for a worker, so that the next can be offered.
func (t *Tenure) Notice() { t.moveTo(kept, offered) }

// Take makes a turn the caller's, who must then Use or Exit it. It reports false if the turn has ended.
func (t *Tenure) Take() (ok bool) {
	t.with(func(*line) {
		ok = t.state == offered || t.state == kept
		if ok {
			t.takeLocked()
		}
	})
	return ok
}

func (t *Tenure) takeLocked() {
	t.state = taken
	t.stopIdleLocked()
}

// Use returns a Tenure that the caller of req can enter. That is t, with no request, if it is on req's terms and
// its token is unspent. Otherwise one write replaces t. If Use fails, t is passed on.
func (t *Tenure) Use(ctx context.Context, req *Request) (*Tenure, error) {
	if t.terms.equal(req.Terms) && !t.tokenSpent && t.Err() == nil && ctx.Err() == nil {
		return t, nil
	}
	t.Stop()
	p := newPlace(ctx, req, false).prepare()
	p.inherited = &txn.Result{View: t.Last().Hint()}
	next, _, err := p.try(ctx, t, func(lease record.Reading) (queue.Step, error) {
		if own, ok := lease.Find(t.hold); ok {
			return queue.TakeTurn(lease.Ending(own), *p.hold)
		}
		return queue.Try(lease, *p.hold, true)
	})
	if err != nil {
		t.Keep()
		t.PassOn(ctx)
		return nil, err
	}
	t.untrack()
	return next, nil
}

// Replaced ends a turn whose hold a Claim has replaced on the Lease.
func (t *Tenure) Replaced() {
	if t.moveTo(leaving, offered, kept) {
		t.Stop()
		t.untrack()
		t.with(func(l *line) { l.drop(t) })
	}
}

// PassOn ends a Tenure that nobody has taken, in the background. If the release fails, the Lease expires.
func (t *Tenure) PassOn(ctx context.Context) { t.with(func(*line) { t.passOnLocked(ctx) }) }

func (t *Tenure) passOnLocked(ctx context.Context) {
	if t.state != taken && t.state != leaving {
		t.state = leaving
		t.stopIdleLocked()
		t.passedOn = t.req.Lines.startLocked(func() error { return t.release(ctx) })
	}
}

// Exit gives up a Tenure that the caller has taken. Unless its batch goes on, that releases it.
func (t *Tenure) Exit(ctx context.Context) error {
	if t.park(ctx) {
		return nil
	}
	return t.release(ctx)
}

// release frees the Lease, or hands it to the next in line.
func (t *Tenure) release(ctx context.Context) error {
	t.Stop()
	t.untrack()
	var (
		heir *Place
		end  session.Ending
	)
	t.with(func(l *line) {
		t.state = leaving
		end.OthersWait, end.Told = l.hasWaiters(), t.told
		if t.terms.Limit != record.Exclusive {
			l.drop(t) // The front may be granted this permit before the reply to its release is back.
		} else if first := l.first(); first != nil && l.front == nil && first.req.Limit == record.Exclusive {
			l.toFront(first)
			heir, end.Next = first, first.hold
		}
	})
	res, err := t.Release(ctx, end)
	t.with(func(l *line) {
		l.drop(t)
		if heir != nil {
			heir.inherited = heirsView(res, *heir.hold)
			heir.wake()
		}
	})
	return err
}

// heirsView returns what a release tells the next goroutine: that it has the Lease, or may have, or else only a hint.
func heirsView(res txn.Result, heir record.Hold) *txn.Result {
	if _, handed := res.Find(heir); handed {
		return &txn.Result{View: res.View}
	}
	if res.Unsure {
		return &txn.Result{View: res.Stale(), Facts: txn.Facts{Unsure: true}}
	}
	return nil
}
