package leaselock

import (
	"context"

	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock/internal/waitlist"
)

// A Waitlist lets the reconciles of one controller wait for locks without blocking a worker.
//
//	waits := leaselock.NewWaitlist()
//	err := ctrl.NewControllerManagedBy(mgr).For(&v1.Pool{}).WatchesRawSource(waits).Complete(waits.Wrap(r))
//
// Inside the wrapped Reconcile, a [Lock.TryAcquire], [TryDo] or [Client.Claim] overtakes no waiter. If the lock
// is busy, the request waits in the same queue as blocking callers. When its turn comes, the lock is kept for it
// for up to min(TTL/3, 5 s), and the request is reconciled again.
//
// A Reconcile may ask for several locks, in sequence or nested. It starts from the top each time, so its
// earlier sections may run more than once. Where different locks can each be busy for longer than a turn is
// kept, take them together with [All].
//
// A request stops waiting when its Reconcile no longer asks for the lock, and when the controller stops.
type Waitlist struct {
	list waitlist.List
}

// NewWaitlist returns a Waitlist for one controller. It serves controllers whose request type is
// [reconcile.Request].
func NewWaitlist() *Waitlist { return &Waitlist{} }

// Start implements source.Source. The controller calls it.
func (w *Waitlist) Start(ctx context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
	if w == nil || ctx == nil || isNil(queue) {
		return failure("start waitlist",
			invalid("the Waitlist or an argument is nil: pass NewWaitlist() to WatchesRawSource"))
	}
	return failure("start waitlist", w.list.Start(ctx, queue))
}

// Wrap returns r with the Waitlist in its context. If r fails only because a lock is busy, Wrap requeues the
// request with no error, in case its turn never comes. That requeue is in time to renew the Claims that r has
// made, and leaves the request's back-off as it was. Any other error passes, and so does a TerminalError.
//
// The Waitlist must also be a source of the controller, or every Reconcile fails with [ErrInvalid].
func (w *Waitlist) Wrap(r reconcile.Reconciler) reconcile.Reconciler {
	return reconcile.Func(func(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
		if w == nil || isNil(r) {
			return reconcile.Result{}, failure("waitlist", invalid("the Waitlist or the Reconciler is nil: pass both"))
		}
		if !w.list.Started() {
			return reconcile.Result{}, failure("waitlist",
				invalid("it is not a source of this controller: add WatchesRawSource(waitlist) to the builder"))
		}
		return w.list.Reconcile(ctx, req, r)
	})
}
