package waitlist

import (
	"context"
	"fmt"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/txn"
)

// A request is all that the List knows of one reconcile.Request. It is forgotten once it wants nothing.
type request struct {
	list   *List
	name   reconcile.Request
	steps  []*step
	places []*place // one for each Lease at most

	arrival  acquire.Arrival // of its first refusal; zero if it has none
	visits   int             // how many of its reconciles are running
	boosted  bool            // it is in the work queue with a turn's priority
	failures int             // how often it had failed before it began to wait
}

// A place is a request's place in line for one Lease, and then its turn.
type place struct {
	want   Want
	line   *acquire.Place // nil once it has a turn
	cancel context.CancelFunc

	turn     *acquire.Tenure
	waited   time.Duration // for the turn
	deadline time.Time     // until which the turn is kept; zero for no limit
	lapse    *time.Timer
}

// onlyWaits reports whether the request has goals, and has reached none of them.
func (r *request) onlyWaits() bool {
	return !r.boosted && slices.ContainsFunc(r.steps, func(s *step) bool { return s.goal.waits() })
}

// setSteps makes these the request's steps, after a reconcile. Its goals lose the Leases that no step wants.
func (r *request) setSteps(steps []*step) {
	for _, s := range r.steps {
		if !slices.Contains(steps, s) {
			s.setGoal(nil)
		}
	}
	r.steps = steps
	for _, s := range steps {
		if s.goal == nil || s.goal.delivered {
			s.setGoal(nil)
			continue
		}
		var wants []Want
		for _, old := range s.goal.wants {
			if w, wanted := strictest(old.ID(), steps); wanted {
				if w.Limit <= old.Limit {
					w = old
				}
				wants = append(wants, w)
			}
		}
		s.goal.wants = wants
	}
}

func (r *request) placeFor(id acquire.ID) *place {
	for _, p := range r.places {
		if p.want.ID() == id {
			return p
		}
	}
	return nil
}

func (r *request) turnFor(id acquire.ID) *acquire.Tenure {
	if p := r.placeFor(id); p != nil {
		return p.turn
	}
	return nil
}

// next returns the index of the first Want of g that has no turn, or their number if all have one.
func (r *request) next(g *goal) int {
	for i, w := range g.wants {
		if r.turnFor(w.ID()) == nil {
			return i
		}
	}
	return len(g.wants)
}

// inHand returns the Wants that g needs a place for now: those whose turn it keeps, and the one that it waits for.
func (r *request) inHand(g *goal) []Want {
	if g.reached {
		return g.wants
	}
	return g.wants[:min(r.next(g)+1, len(g.wants))]
}

// update makes the request's places match its goals. Every change to either ends with it.
func (r *request) update() {
	if r.list.running.Err() != nil {
		r.setSteps(nil)
	}
	var needed, keptByAll []acquire.ID
	for _, s := range r.steps {
		g := s.goal
		if g == nil {
			continue
		}
		if g.waits() {
			r.pursue(g)
		}
		for _, w := range r.inHand(g) {
			needed = append(needed, w.ID())
		}
		if g.forAll && g.waits() {
			keptByAll = append(keptByAll, r.keepForAll(s)...)
		}
	}
	for _, p := range slices.Clone(r.places) {
		// A reconcile that is running may yet ask for what no goal needs.
		mayBeAsked := r.visits > 0 && r.list.running.Err() == nil
		switch id := p.want.ID(); {
		case !mayBeAsked && !slices.Contains(needed, id):
			r.giveUp(p)
		case p.turn != nil && !slices.Contains(keptByAll, id):
			r.keepUntil(p, time.Now().Add(p.turn.Window()))
		}
	}
	if len(r.steps) == 0 && r.visits == 0 && !r.boosted {
		delete(r.list.requests, r.name)
	}
}

// keepForAll sets the limits of a waiting call of All on the turns that it has. They are the call's own, on whatever
// terms it has a turn. It returns the Leases that may be kept for longer than a window.
func (r *request) keepForAll(s *step) (kept []acquire.ID) {
	for _, w := range s.goal.wants[:r.next(s.goal)] {
		if own, _ := strictest(w.ID(), []*step{s}); own.MaxKeep > 0 {
			r.keepUntil(r.placeFor(w.ID()), time.Now().Add(own.MaxKeep))
		}
		if s.goal.inOrder() {
			kept = append(kept, w.ID())
		}
	}
	return kept
}

// pursue takes a place for the next Lease of g. If g has them all, it has the request enqueued.
func (r *request) pursue(g *goal) {
	if r.next(g) > 0 {
		g.gotFirst()
	}
	i := r.next(g)
	if i == len(g.wants) {
		r.reach(g, nil)
		return
	}
	for _, w := range g.wants[:i] {
		r.turnFor(w.ID()).Notice() // It does not wait for a worker, so it must not hold other turns back.
	}
	if r.placeFor(g.wants[i].ID()) == nil {
		r.takePlace(g, g.wants[i])
	}
	g.seen = nil
}

func (r *request) reach(g *goal, err error) {
	g.uncount()
	g.reached, g.err = true, err
	r.list.enqueue(r)
}

func (r *request) takePlace(g *goal, w Want) {
	var seen txn.View
	if g.seen != nil && g.seenAt == w.ID() {
		seen = *g.seen
	}
	ctx, cancel := context.WithCancel(chance.With(r.list.running, g.chance))
	p := &place{want: w, cancel: cancel}
	began := time.Now()
	p.line = w.Enqueue(ctx, g.arrival, seen, func(t *acquire.Tenure, err error) {
		r.placeEnded(p, t, time.Since(began), err)
	})
	r.places = append(r.places, p)
}

// placeEnded hears that a place has got its turn, or has failed.
func (r *request) placeEnded(p *place, t *acquire.Tenure, waited time.Duration, err error) {
	r.list.mu.Lock()
	defer r.list.unlock()
	switch {
	case !slices.Contains(r.places, p):
		if err == nil {
			t.PassOn(r.list.running)
		}
		return
	case err == nil:
		p.waited = waited
		r.gotTurn(p, t)
		return
	}
	r.giveUp(p)
	for _, s := range r.steps {
		if s.goal.waits() && s.goal.has(p.want.ID()) && r.list.running.Err() == nil {
			r.reach(s.goal, fmt.Errorf("wait for %v: %w", p.want.Lease.Key, err))
		}
	}
	r.update()
}

func (r *request) gotTurn(p *place, t *acquire.Tenure) {
	p.line, p.turn = nil, t
	if len(combine(r.steps, nil)) > 1 {
		t.Pin()
	}
	r.update()
}

// keepUntil has p's turn lapse at the deadline, unless it will before.
func (r *request) keepUntil(p *place, deadline time.Time) {
	if p.lapse != nil {
		if !deadline.Before(p.deadline) {
			return
		}
		p.lapse.Stop()
	}
	p.deadline = deadline
	p.lapse = time.AfterFunc(time.Until(deadline), func() { r.lapsed(p) })
}

// lapsed passes on a turn that has been kept for as long as it may be.
func (r *request) lapsed(p *place) {
	r.list.mu.Lock()
	defer r.list.unlock()
	if !slices.Contains(r.places, p) {
		return
	}
	useAll := r.visits > 0 && len(combine(r.steps, nil)) > 1
	for _, s := range r.steps {
		switch g := s.goal; {
		case g == nil || !g.has(p.want.ID()):
		case g.reached:
			// The request is still in the work queue, and takes a new place when it runs.
			s.setGoal(nil)
			r.arrival = 0
		default:
			g.putFirst(r.next(g), r.waited(g) < p.turn.Window())
			useAll = useAll || !g.forAll
		}
	}
	if useAll {
		r.list.after = append(r.list.after, func() { p.want.Observer.KeptTooLong(r.list.running, r.name.String()) })
	}
	r.giveUp(p)
	r.update()
}

// waited returns how long g has waited for the turns that it keeps.
func (r *request) waited(g *goal) (sum time.Duration) {
	for _, w := range g.wants[:r.next(g)] {
		sum += r.placeFor(w.ID()).waited
	}
	return sum
}

// forget takes p off the request, and leaves its turn alone.
func (r *request) forget(p *place) {
	r.places = slices.DeleteFunc(r.places, func(other *place) bool { return other == p })
	p.cancel()
	if p.lapse != nil {
		p.lapse.Stop()
	}
}

// giveUp gives up p, unless it is nil. It does not wait for the server.
func (r *request) giveUp(p *place) {
	if p == nil {
		return
	}
	r.forget(p)
	if p.turn != nil {
		p.turn.PassOn(r.list.running)
	} else {
		p.line.Cancel()
	}
}
