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
	onlyFirst bool  // it waits for its first Lease only to know that it is no longer busy, and does not keep it
	reached   bool  // it has all its turns, or has failed, and the request has been enqueued
	delivered bool  // a reconcile has begun since
	err       error // why it has failed
}

func (g *goal) waits() bool { return g != nil && !g.reached }

func (g *goal) has(id acquire.ID) bool {
	return slices.ContainsFunc(g.wants, func(w Want) bool { return w.ID() == id })
}

// inOrder reports whether g takes its Leases in the order of their keys. No two such goals wait for each other.
func (g *goal) inOrder() bool { return slices.IsSortedFunc(g.wants, byKey) }

// putFirst has g wait for the busy Lease at this index first, and then take the rest in the order of their keys.
//
// Keeping that Lease is worth the risk of a deadlock only if the rest are quick to get. Otherwise goals would
// block each other until their turns lapse, and so keep the waits long for ever.
func (g *goal) putFirst(i int, restIsQuick bool) {
	rest := slices.Concat(g.wants[:i], g.wants[i+1:])
	slices.SortStableFunc(rest, byKey)
	g.wants = slices.Concat(g.wants[i:i+1], rest)
	g.onlyFirst = !restIsQuick
}

// gotFirst is told that g has the turn for its first Lease.
func (g *goal) gotFirst() {
	if g.onlyFirst {
		slices.SortStableFunc(g.wants, byKey)
	}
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
