package waitlist

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/errs"
	"github.com/leaselock/leaselock/internal/hold"
	"github.com/leaselock/leaselock/internal/txn"
)

// An Ask is one call of a reconcile that asks for Leases. Outside a Waitlist it is nil, and its methods then
// go straight to the Client's lines.
type Ask struct {
	visit   *Visit
	step    *step
	arrival acquire.Arrival

	// List.mu guards these.
	later        []*step         // the steps that followed this one in earlier reconciles
	laterHasTurn bool            // the request has come back with a turn for one of those
	tried        []acquire.ID    // the Leases that the call has got to, which are so known to be distinct
	turn         *acquire.Tenure // the turn that a Claim was shown
}

// Ask begins a call. It returns nil if the Visit is nil or over, or the call wants nothing.
func (v *Visit) Ask(kind Kind, wants ...Want) *Ask {
	if v == nil || len(wants) == 0 {
		return nil
	}
	r := v.request
	r.list.mu.Lock()
	defer r.list.unlock()
	if v.over {
		return nil
	}
	a := &Ask{visit: v, arrival: acquire.Arrive()}
	if i := slices.IndexFunc(v.expected, func(s *step) bool { return s.is(kind, wants) }); i >= 0 {
		a.step, a.later = v.expected[i], slices.Clone(v.expected[i+1:])
		v.expected = slices.Delete(v.expected, i, i+1)
	} else {
		a.step = &step{kind: kind}
		r.steps = append(r.steps, a.step)
		v.movedOn = true
	}
	a.step.wants = wants
	v.asked = append(v.asked, a.step)
	a.laterHasTurn = slices.ContainsFunc(r.places, func(p *place) bool {
		_, wanted := strictest(p.want.ID(), a.later)
		return wanted && p.turn != nil
	})
	return a
}

// Pending returns the error of a wait that has failed since the last reconcile. For a Lock that the request is
// waiting for, it returns the refusal, which so needs no request. retryAfter gives a refusal's advice.
func (a *Ask) Pending(retryAfter func(error) time.Duration) (types.NamespacedName, error) {
	if a == nil {
		return types.NamespacedName{}, nil
	}
	r := a.visit.request
	r.list.mu.Lock()
	defer r.list.unlock()
	for _, s := range append([]*step{a.step}, a.later...) {
		if g := s.goal; g != nil && g.err != nil && (s == a.step || g.has(a.step.wants[0].ID())) {
			s.setGoal(nil)
			return a.step.wants[0].Lease.Key, g.err
		}
	}
	g := a.inLine()
	if g == nil || a.step.kind != Try {
		return types.NamespacedName{}, nil
	}
	busy := g.wants[r.next(g)]
	err := busy.Refusal()
	a.noteRefusal(retryAfter(err))
	return busy.Lease.Key, refusal{err}
}

// waitingGoals returns the goals of this step and the later ones that the request goes on waiting for. There are
// none if it has come back with a later step's turn, which it would lose by waiting for this step alone.
func (a *Ask) waitingGoals() []*goal {
	if slices.ContainsFunc(a.later, func(s *step) bool { return s.goal != nil && s.goal.reached }) {
		return nil
	}
	var goals []*goal
	for _, s := range append([]*step{a.step}, a.later...) {
		if s.goal.waits() {
			goals = append(goals, s.goal)
		}
	}
	return goals
}

// inLine returns the goal that has a place or a turn for a Lease that the call wants, or nil.
func (a *Ask) inLine() *goal {
	for _, g := range a.waitingGoals() {
		for _, w := range a.visit.request.inHand(g) {
			if _, wanted := strictest(w.ID(), []*step{a.step}); wanted {
				return g
			}
		}
	}
	return nil
}

func (a *Ask) noteRefusal(retryAfter time.Duration) {
	a.visit.later = a.later
	a.visit.retryAt = sooner(a.visit.retryAt, time.Now().Add(retryAfter))
}

// Get gets a Tenure for a Lock: the request's turn if it has one, or else a new one. If the server refuses a
// try, Get also returns the Lease as it was then.
func (a *Ask) Get(ctx context.Context, req *acquire.Request, wait bool) (*acquire.Tenure, txn.View, error) {
	if turn, terms := a.takeTurn(req); turn != nil {
		t, err := turn.Use(ctx, terms)
		if !wait || !errors.Is(err, errs.ErrHeld) {
			return t, txn.View{}, err
		}
	}
	if !wait {
		return req.Try(ctx, a != nil)
	}
	t, err := req.Acquire(ctx, hold.Keys)
	return t, txn.View{}, err
}

// takeTurn takes the request's turn for req's Lease, if it has one. It also returns the terms on which to use
// that, which are strict enough for the later steps too.
func (a *Ask) takeTurn(req *acquire.Request) (*acquire.Tenure, *acquire.Request) {
	if a == nil {
		return nil, nil
	}
	r, id := a.visit.request, req.ID()
	r.list.mu.Lock()
	defer r.list.unlock()
	a.tried = append(a.tried, id)
	p := r.placeFor(id)
	if p == nil || a.visit.over || p.turn == nil && a.step.kind != Block {
		return nil, nil
	}
	for _, s := range r.steps {
		if a.step.kind == Block && s.goal.waits() && s.goal.has(id) {
			s.setGoal(nil) // The call would stand behind the request's own place, or that behind the call.
		}
	}
	if p.turn == nil || !p.turn.Take() {
		a.arrival = cmp.Or(r.arrival, a.arrival) // If its turn has ended early, that was not its fault.
		r.giveUp(p)
		return nil, nil
	}
	r.forget(p)
	terms := *req
	if later, wanted := strictest(id, a.visit.expected); wanted {
		terms.Limit = min(terms.Limit, max(later.Limit, p.turn.Hold().Limit))
	}
	return p.turn, &terms
}

// Keep is offered a Tenure whose hold has ended. It reports whether it has taken that, for a later step.
func (a *Ask) Keep(t *acquire.Tenure) bool { return a != nil && a.visit.keep(t.ID(), t) }

// Turn returns the request's turn for a Claim's Lease, or nil. The turn stays the request's.
func (a *Ask) Turn() *acquire.Tenure {
	if a == nil {
		return nil
	}
	a.visit.request.list.mu.Lock()
	defer a.visit.request.list.unlock()
	a.turn = a.visit.request.turnFor(a.step.wants[0].ID())
	return a.turn
}

// Served says that the call has got all that it asked for, and whether a Claim has replaced its Turn.
func (a *Ask) Served(replacedTurn bool) {
	if a == nil {
		return
	}
	r := a.visit.request
	r.list.mu.Lock()
	defer r.list.unlock()
	a.step.standing = a.step.kind == Claim
	a.step.setGoal(nil)
	if replacedTurn {
		a.turn.Replaced()
		if p := r.placeFor(a.turn.ID()); p != nil && p.turn == a.turn {
			r.forget(p)
		}
	}
	if !a.visit.over {
		r.update()
	}
}

// Refused says that the Lease id has kept the call out with err, and gives the request a goal. It returns the
// error for the caller. seen is that Lease as the call has just read it, if it has.
func (a *Ask) Refused(ctx context.Context, id acquire.ID, seen txn.View, err error, retryAfter time.Duration) error {
	if a == nil || a.step.kind == Block || ctx.Err() != nil {
		return err
	}
	r := a.visit.request
	r.list.mu.Lock()
	defer r.list.unlock()
	if a.visit.over || r.list.running.Err() != nil {
		return err
	}
	a.step.standing = false
	a.noteRefusal(retryAfter)
	r.arrival = cmp.Or(r.arrival, a.arrival)
	if a.turn != nil && a.turn == r.turnFor(id) {
		r.giveUp(r.placeFor(id)) // It was of no use.
	}
	if !slices.ContainsFunc(a.waitingGoals(), func(g *goal) bool { return g.has(id) }) {
		g := a.setGoal()
		g.chance, g.seen, g.seenAt = chance.From(ctx), &seen, id
	}
	r.update()
	return refusal{err}
}

// setGoal gives the refused step a goal. If the request has shown that it needs its steps served together, the
// goal is for them all, and belongs to the last.
func (a *Ask) setGoal() *goal {
	r, owner := a.visit.request, a.step
	g := &goal{arrival: a.arrival, forAll: len(a.step.wants) > 1}
	if a.laterHasTurn {
		steps := slices.Concat(a.visit.asked, a.later)
		for _, s := range steps {
			if len(s.wants) == 1 {
				a.tried = append(a.tried, s.wants[0].ID())
			}
		}
		for _, s := range append([]*step{a.step}, a.later...) {
			s.setGoal(nil)
		}
		owner, g.wants = steps[len(steps)-1], combine(steps, a.tried)
		// It keeps each Lease while it waits for the next, so it must not wait behind those who came after it.
		g.arrival, g.forAll = r.arrival, false
	} else {
		g.wants = combine([]*step{a.step}, a.tried)
		for i, w := range g.wants {
			g.wants[i], _ = strictest(w.ID(), append([]*step{a.step}, a.later...))
		}
	}
	for _, w := range g.wants {
		// A place that an earlier call of this reconcile waits in serves both. One on other terms is out of date.
		inUse := slices.ContainsFunc(a.visit.asked, func(s *step) bool { return s.goal.waits() && s.goal.has(w.ID()) })
		if p := r.placeFor(w.ID()); p != nil && !p.want.sameAs(w) && !inUse {
			r.giveUp(p)
		}
	}
	g.uncount = g.wants[0].Observer.Waiting()
	owner.setGoal(g)
	return g
}
