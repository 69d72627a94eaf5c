package leaselock

import (
	"context"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/session"
	"github.com/leaselock/leaselock/internal/txn"
)

// maxTurnTTL is the most that a crash costs others while a turn is kept, whatever was asked for.
const maxTurnTTL = defaultTTL

// A place is one request's wait for a Lock, or for all the Locks of an All. It has a goroutine only once it
// is at the front of its Client's line.
type place struct {
	list   *Waitlist
	req    reconcile.Request
	locks  []*Lock // with the TTL of a turn
	cancel context.CancelFunc

	// Waitlist.mu guards these.
	lock  *Lock          // the one that it waits for now
	line  *acquire.Place // its place for that one
	turns turns          // set once it has them all
	err   error          // set if it cannot get them
	lapse *time.Timer
}

func (w *Waitlist) newPlaceLocked(asking context.Context, req reconcile.Request, locks []*Lock) *place {
	p := &place{list: w, req: req}
	for _, l := range locks {
		s := *l.settings
		s.ttl, s.reason = min(s.ttl, maxTurnTTL), ""
		p.locks = append(p.locks, &Lock{client: l.client, key: l.key, settings: &s})
	}
	ctx, cancel := context.WithCancel(chance.With(w.running, chance.From(asking)))
	p.cancel, p.lock = cancel, p.locks[0]
	p.line = p.lock.client.lines.Enqueue(p.lock.request(ctx), func() { go p.wait(ctx) })
	return p
}

func (p *place) isFor(locks []*Lock) bool {
	return slices.EqualFunc(p.locks, locks, func(a, b *Lock) bool { return a.id() == b.id() && a.settings.limit == b.settings.limit })
}

func (p *place) overlaps(locks []*Lock) bool {
	return slices.ContainsFunc(p.locks, func(a *Lock) bool {
		return slices.ContainsFunc(locks, func(b *Lock) bool { return a.id() == b.id() })
	})
}

func (p *place) refusal() error {
	p.list.mu.Lock()
	lock, line := p.lock, p.line
	p.list.mu.Unlock()
	return wrapOn("acquire", lock.key, refusal(lock.key, line.Blocker()))
}

// wait gets a turn at each Lock in order, as a blocking All would, and then has the request enqueued.
func (p *place) wait(ctx context.Context) {
	w := p.list
	w.mu.Lock()
	line := p.line
	w.mu.Unlock()

	stopLogging := p.locks[0].logLongWait(ctx, line)
	grant, err := line.Contend(ctx)
	stopLogging()
	kept, window := turns{}, record.Forever
	for i := 0; err == nil; {
		kept[p.locks[i].id()] = keepTurn(ctx, p.locks[i], line, grant)
		window = min(window, line.Hold().Margin())
		if i++; i == len(p.locks) {
			break
		}
		line, grant, err = p.locks[i].wait(ctx, func(line *acquire.Place) {
			w.mu.Lock()
			defer w.mu.Unlock()
			p.lock, p.line = p.locks[i], line
		})
	}

	w.mu.Lock()
	wanted := ctx.Err() == nil
	switch {
	case wanted && err != nil:
		p.err = wrapOn("wait for", p.lock.key, err)
	case wanted:
		p.turns, kept = kept, nil
		// A request that misses its turn is still in the work queue, and takes a new place when it runs.
		p.lapse = time.AfterFunc(window, func() {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.giveUpLocked(p.req, func(other *place) bool { return other == p })
		})
	}
	w.mu.Unlock()
	if kept.release(ctx); wanted {
		w.enqueue(p.req)
	}
}

// endLocked gives up the place and its turns. It does not wait for the server.
func (p *place) endLocked() {
	p.cancel()
	if p.lock == p.locks[0] {
		p.line.Cancel() // If it is at the front already, its goroutine leaves the line.
	}
	if p.lapse != nil {
		p.lapse.Stop()
	}
	p.turns.release(p.list.running)
	p.turns = nil
}

// A turn is a short Lock that keeps a key for a request. Nobody is ever inside it: the request replaces it
// with a hold of its own.
type turn struct {
	line      *acquire.Place
	session   *session.Session
	displaced []record.Holding
}

func keepTurn(ctx context.Context, l *Lock, line *acquire.Place, grant acquire.Grant) *turn {
	s := session.New(ctx, session.Config{
		Lease: l.client.lease(l.key, *l.settings), Hold: line.Hold(), KeepAlive: true, DeleteOnRelease: l.settings.deleteOnRelease,
		OnFault: func(error) {}, OnLost: func(error) {}, // The request finds out when it tries to replace it.
	}, grant.View)
	s.Start()
	return &turn{line: line, session: s, displaced: grant.Displaced}
}

func (t *turn) replace(ctx context.Context, req acquire.Request) (*acquire.Place, acquire.Grant, error) {
	_ = t.session.Stop()
	line, grant, err := t.line.Replace(ctx, req)
	if err != nil {
		go t.release(ctx)
		return nil, grant, err
	}
	grant.Displaced = append(t.displaced, grant.Displaced...)
	return line, grant, nil
}

func (t *turn) release(ctx context.Context) {
	_ = t.session.Stop()
	_ = t.line.Exit(func(next *record.Hold, crowded bool) (txn.Result, error) { // If this fails, it expires.
		return t.session.Release(ctx, next, crowded)
	})
}

// turns is the turns that one call may use. It is nil outside a Waitlist.
type turns map[holdID]*turn

// take removes a turn, which the caller must then replace.
func (ts turns) take(id holdID) *turn {
	t := ts[id]
	delete(ts, id)
	return t
}

// lend calls claim with the hold of the turn for id, or nil, and what that took over from. claim reports
// whether it has replaced that hold.
func (ts turns) lend(id holdID, claim func(*record.Hold, []record.Holding) (replaced bool, err error)) error {
	t := ts[id]
	if t == nil {
		_, err := claim(nil, nil)
		return err
	}
	_ = t.session.Stop()
	hold := t.line.Hold()
	replaced, err := claim(&hold, t.displaced)
	if replaced {
		ts.take(id).line.Leave()
	}
	return err
}

// release passes on the turns that are left, in the background.
func (ts turns) release(ctx context.Context) {
	for id := range ts {
		go ts.take(id).release(ctx)
	}
}
