package waitlist

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

const (
	// minRequeue is the soonest that a refused request comes back without its turn having come.
	minRequeue = 10 * time.Second
	// moment is a delay that only makes a work queue merge an addition with the delayed ones.
	moment = time.Millisecond
	// maxFailures is the count at which controller-runtime's back-off has stopped growing.
	maxFailures = 18
)

// Reconcile runs one reconcile of inner, with a Visit in its context.
func (l *List) Reconcile(
	ctx context.Context, name reconcile.Request, inner reconcile.Reconciler,
) (reconcile.Result, error) {
	if result, again := l.restoreBackOff(name); again {
		return result, nil
	}
	v := l.begin(name)
	how := failed // It stays so if inner panics.
	defer func() { v.end(how) }()
	result, err := inner.Reconcile(context.WithValue(ctx, visitKey{}, v), name)

	switch {
	case errors.Is(err, reconcile.TerminalError(nil)):
		how = terminal
	case onlyRefusals(err):
		how, err = refused, nil
		result.RequeueAfter = v.requeueAfter(result.RequeueAfter)
		if queue, ok := l.queue.(controllerQueue); ok {
			v.failures = min(queue.NumRequeues(name), maxFailures)
		}
	case err == nil:
		how = succeeded
	}
	if v.boosted && result.Priority == nil {
		result.Priority = ptr.To(0) // Otherwise its requeues would keep turnPriority for good.
	}
	return result, err
}

// Started reports whether the List has been connected to a controller.
func (l *List) Started() bool {
	l.mu.Lock()
	defer l.unlock()
	return l.running != nil
}

// restoreBackOff gives a request that has stopped waiting, or has failed again, the count of failures that it had
// before. If it has done so, the request must come again in a moment, and this reconcile must do nothing.
//
// The controller forgets that count whenever a reconcile returns no error, and a work queue counts a failure only
// by adding the request. Those additions merge into one, which has to run before the next failure can be timed.
func (l *List) restoreBackOff(name reconcile.Request) (_ reconcile.Result, again bool) {
	l.mu.Lock()
	r := l.requests[name]
	failures := 0
	if r != nil && r.failures > 0 && (!r.onlyWaits() || l.queue.NumRequeues(name) > 0) {
		failures, r.failures = r.failures, 0
	}
	l.unlock()
	if failures == 0 {
		return reconcile.Result{}, false
	}
	missing := failures - l.queue.NumRequeues(name)
	if missing <= 0 {
		return reconcile.Result{}, false
	}
	l.queue.AddAfter(name, moment)
	for range missing - 1 {
		l.queue.AddRateLimited(name)
	}
	return reconcile.Result{Requeue: true}, true // Only this counts a failure without an error.
}

// A refusal is the error of an Ask whose request has a goal.
type refusal struct{ error }

func (e refusal) Unwrap() error { return e.error }

// onlyRefusals reports whether err is a refusal, however wrapped, and is joined with no other error.
func onlyRefusals(err error) bool {
	switch e := err.(type) { //nolint:errorlint // It walks the tree itself.
	case refusal:
		return true
	case interface{ Unwrap() error }:
		return onlyRefusals(e.Unwrap())
	case interface{ Unwrap() []error }:
		return !slices.ContainsFunc(e.Unwrap(), func(err error) bool { return !onlyRefusals(err) })
	case interface{ Errors() []error }: // apimachinery's Aggregate
		return onlyRefusals(errors.Join(e.Errors()...))
	}
	return false
}
