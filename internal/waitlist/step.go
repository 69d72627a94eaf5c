package waitlist

import (
	"slices"
	"time"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/txn"
)

// A Want is one Lease that a call asks for.
type Want struct {
	*acquire.Request
	// MaxKeep is how long All may keep this Lease while it waits for later ones.
	MaxKeep time.Duration
}

// Kind is the sort of call that asks.
type Kind int

// The kinds of call.
const (
	Try   Kind = iota // TryAcquire, of one Lock or of All
	Block             // Acquire
	Claim             // its Want has the holder's name as the identity
)

// A step is one call that a request's reconciles make.
type step struct {
	kind     Kind
	wants    []Want // in the order of their keys
	standing bool   // it is a Claim that the request has, and so needs no turn
	goal     *goal  // nil unless the request waits on its account
}

// is reports whether a call is this step again.
func (s *step) is(kind Kind, wants []Want) bool {
	return s.kind == kind && slices.EqualFunc(s.wants, wants, Want.sameAs)
}

func (w Want) sameAs(other Want) bool {
	return w.ID() == other.ID() && w.Limit == other.Limit && w.Identity == other.Identity
}

// strictest returns the Want for a Lease whose turn would serve each of these steps, if any of them needs one.
func strictest(id acquire.ID, steps []*step) (found Want, ok bool) {
	for _, s := range steps {
		for _, w := range s.wants {
			if !s.standing && w.ID() == id && (!ok || w.Limit < found.Limit) {
				found, ok = w, true
			}
		}
	}
	return found, ok
}

// A goal is the Leases that a request takes, one after another, before it runs again.
type goal struct {
	wants   []Want
	arrival acquire.Arrival
	chance  chance.Source
	seen    *txn.View // the Lease seenAt, as the refusal has just read it
	seenAt  acquire.ID
	uncount func() // ends its count as a waiter

	forAll    bool  // it is one call of All, which keeps earlier Leases for longer than a window
	reordered bool  // it has waited too long, and now takes the busy Lease first
	reached   bool  // it has all its turns, or has failed, and the request has been enqueued
	delivered bool  // a reconcile has begun since
	err       error // why it has failed
}

func (g *goal) waits() bool { return g != nil && !g.reached }

func (g *goal) has(id acquire.ID) bool {
	return slices.ContainsFunc(g.wants, func(w Want) bool { return w.ID() == id })
}

// putFirst has g take the Lease at this index first. The rest go back into the order of their keys, since goals that
// keep Leases out of that order can block each other until a turn lapses.
func (g *goal) putFirst(i int) {
	rest := slices.Concat(g.wants[:i], g.wants[i+1:])
	slices.SortStableFunc(rest, byKey)
	g.wants = slices.Concat(g.wants[i:i+1], rest)
	g.reordered = true
}

func byKey(a, b Want) int { return acquire.CompareKeys(a.Lease.Key, b.Lease.Key) }

// setGoal gives s another goal, or none.
func (s *step) setGoal(g *goal) {
	if s.goal.waits() {
		s.goal.uncount()
	}
	s.goal = g
}

// combine returns one Want for each Lease that these steps need, in the order of their keys.
//
// One key under two Clients may be one Lease, and a goal would then wait for itself. So a second Client's
// counts only if distinct says that it is another Lease.
func combine(steps []*step, distinct []acquire.ID) []Want {
	var wants []Want
	for _, s := range steps {
		for _, w := range s.wants {
			listed := slices.ContainsFunc(wants, func(have Want) bool {
				return have.ID() == w.ID() || have.Lease.Key == w.Lease.Key && !slices.Contains(distinct, w.ID())
			})
			if !listed && !s.standing {
				w, _ = strictest(w.ID(), steps)
				wants = append(wants, w)
			}
		}
	}
	slices.SortStableFunc(wants, byKey)
	return wants
}
