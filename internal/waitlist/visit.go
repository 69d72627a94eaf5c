package waitlist

import (
	"context"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/record"
)

// A Visit is one reconcile of one request.
type Visit struct {
	request  *request
	boosted  bool // the request was enqueued with a turn's priority
	failures int  // how often the request had failed, if this reconcile is refused

	// List.mu guards these.
	asked    []*step   // in this reconcile
	expected []*step   // those of earlier reconciles that it has yet to ask for
	later    []*step   // the expected steps that come after the last refusal
	retryAt  time.Time // when to come back should no turn come; zero until it is refused
	renewAt  time.Time // when the first of its Claims must be renewed; zero if it has none
	movedOn  bool      // it has asked for something that earlier reconciles did not
	over     bool
}

type visitKey struct{}

// VisitIn returns the Visit that ctx belongs to, or nil. A nil Visit makes nil Asks.
func VisitIn(ctx context.Context) *Visit {
	v, _ := ctx.Value(visitKey{}).(*Visit)
	return v
}

type outcome int

const (
	succeeded outcome = iota
	refused
	failed
	terminal
)

func (l *List) begin(name reconcile.Request) *Visit {
	l.mu.Lock()
	defer l.unlock()
	r := l.requests[name]
	if r == nil {
		r = &request{list: l, name: name}
		l.requests[name] = r
	}
	v := &Visit{request: r, boosted: r.boosted, expected: slices.Clone(r.steps)}
	r.boosted = false
	r.visits++
	for _, s := range r.steps {
		if s.goal != nil && s.goal.reached {
			s.goal.delivered = true
		}
	}
	for _, p := range r.places {
		if p.turn != nil {
			p.turn.Notice()
		}
	}
	return v
}

// end decides what the request still wants.
func (v *Visit) end(how outcome) {
	r := v.request
	r.list.mu.Lock()
	defer r.list.unlock()
	v.over = true
	r.visits--
	defer r.update()
	if how == failed && len(v.asked) == 0 {
		return // It has shown nothing, and will be retried.
	}

	wasRefused := !v.retryAt.IsZero()
	var steps []*step
	switch {
	case how == failed && v.movedOn && !wasRefused:
		steps = v.asked
	case how == failed:
		steps = slices.Concat(v.asked, v.expected)
	case how != terminal && wasRefused:
		// Refused at a step that it has taken before, it still wants the later ones.
		later := slices.DeleteFunc(v.later, func(s *step) bool { return slices.Contains(v.asked, s) })
		steps = slices.Concat(v.asked, later)
	}
	r.setSteps(steps)
	if how == refused {
		r.failures = max(r.failures, v.failures)
	} else if how != failed {
		r.failures = 0
	}
}

// RenewBy says that the reconcile has a Claim which it must renew within d.
func (v *Visit) RenewBy(d time.Duration) {
	if v == nil {
		return
	}
	v.request.list.mu.Lock()
	defer v.request.list.unlock()
	v.renewAt = sooner(v.renewAt, time.Now().Add(d))
}

// requeueAfter returns when a refused request comes back if its turn does not. asked is what Reconcile returned.
func (v *Visit) requeueAfter(asked time.Duration) time.Duration {
	v.request.list.mu.Lock()
	defer v.request.list.unlock()
	after := max(time.Until(v.retryAt), minRequeue)
	if !v.renewAt.IsZero() {
		after = min(after, max(time.Until(v.renewAt), moment))
	}
	if asked > 0 {
		after = min(after, asked)
	}
	return after
}

// sooner returns the earlier time. A zero a is no time.
func sooner(a, b time.Time) time.Time {
	if a.IsZero() || b.Before(a) {
		return b
	}
	return a
}

// Unclaiming is told that the reconcile is about to end a Claim, which will so need a turn again next time. If a
// later step wants the same Lease, Unclaiming replaces the Claim by a turn, and reports true.
func (v *Visit) Unclaiming(ctx context.Context, id acquire.ID, holder string) (replaced bool) {
	if v == nil {
		return false
	}
	l := v.request.list
	l.mu.Lock()
	for _, s := range v.asked {
		if s.standing && s.wants[0].ID() == id && s.wants[0].Identity == holder {
			s.standing = false
		}
	}
	want, wanted := strictest(id, v.expected)
	wanted = wanted && !v.over
	l.unlock()
	if !wanted {
		return false
	}
	t := want.Succeed(ctx, record.Hold{Kind: record.Claim, Holder: holder})
	if t == nil {
		return false
	}
	t.Notice()
	if !v.keep(id, t) {
		t.PassOn(ctx)
	}
	return true
}

// keep makes t the request's turn, if the reconcile has yet to ask for that Lease again.
func (v *Visit) keep(id acquire.ID, t *acquire.Tenure) bool {
	r := v.request
	r.list.mu.Lock()
	defer r.list.unlock()
	want, wanted := strictest(id, v.expected)
	if v.over || !wanted || r.list.running.Err() != nil || t.Hold().Limit > want.Limit {
		return false
	}
	r.giveUp(r.placeFor(id))
	p := &place{want: want, cancel: func() {}}
	r.places = append(r.places, p)
	t.Keep()
	r.gotTurn(p, t)
	return true
}
