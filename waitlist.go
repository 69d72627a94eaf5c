package leaselock

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

const (
	// turnPriority puts a request whose turn has come ahead of ordinary work, whose priority is zero or less.
	turnPriority = 100
	// minRequeue is the soonest that a refused request comes back without its turn having come.
	minRequeue = 10 * time.Second
)

// A Waitlist lets the reconciles of one controller wait for locks without blocking a worker.
//
//	waits := leaselock.NewWaitlist()
//	err := ctrl.NewControllerManagedBy(mgr).For(&v1.Pool{}).WatchesRawSource(waits).Complete(waits.Wrap(r))
//
// Inside the wrapped Reconcile, a [Lock.TryAcquire], [TryDo] or [Client.Claim] overtakes no waiter. If it is
// refused, its request keeps a place in the same line as blocking waiters. On its turn the request is enqueued,
// and the lock is kept for it for min(TTL/3, 5 s). A reconcile that succeeds without asking again gives up its
// places and turns, and so do all when the controller stops.
type Waitlist struct {
	mu      sync.Mutex
	running context.Context //nolint:containedctx // It is the controller's lifetime, and nil until Start.
	queue   workqueue.TypedRateLimitingInterface[reconcile.Request]
	places  map[reconcile.Request][]*place
}

// NewWaitlist returns a Waitlist for one controller.
func NewWaitlist() *Waitlist { return &Waitlist{} }

// Start implements source.Source. The controller calls it.
func (w *Waitlist) Start(ctx context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
	if w == nil || ctx == nil || isNil(queue) {
		return failure("start waitlist", invalid("the Waitlist or an argument is nil: pass NewWaitlist() to WatchesRawSource"))
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.running != nil {
		return failure("start waitlist", invalid("it has been started already: make one for each controller"))
	}
	w.running, w.queue, w.places = ctx, queue, map[reconcile.Request][]*place{}
	context.AfterFunc(ctx, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		for req := range w.places {
			w.giveUpLocked(req, func(*place) bool { return true })
		}
	})
	return nil
}

// Wrap returns r with the Waitlist in its context. If r returns a refusal that has a place on the Waitlist, and
// no other error, Wrap turns that into a requeue with no error, in case the turn never comes.
//
// The Waitlist must also be a source of the controller, or every Reconcile fails with [ErrInvalid].
func (w *Waitlist) Wrap(r reconcile.Reconciler) reconcile.Reconciler {
	return reconcile.Func(func(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
		if w == nil || isNil(r) {
			return reconcile.Result{}, failure("waitlist", invalid("the Waitlist or the Reconciler is nil: pass both"))
		}
		v, err := w.begin(req)
		if err != nil {
			return reconcile.Result{}, err
		}
		succeeded := false // It stays so if r panics.
		defer func() { v.end(succeeded) }()
		result, err := r.Reconcile(context.WithValue(ctx, visitKey{}, v), req)
		succeeded = err == nil || errors.Is(err, reconcile.TerminalError(nil))

		if held := (*HeldError)(nil); onlyWaitlisted(err) && errors.As(err, &held) {
			if net := max(held.RetryAfter, minRequeue); result.RequeueAfter <= 0 || result.RequeueAfter > net {
				result.RequeueAfter = net
			}
			err, succeeded = nil, false
		}
		if v.forTurn && result.Priority == nil {
			result.Priority = ptr.To(0) // Otherwise its requeues would keep turnPriority for good.
		}
		return result, err
	})
}

// waitlisted is a refusal whose request has a place.
type waitlisted struct{ refusal error }

func (e waitlisted) Error() string { return e.refusal.Error() }
func (e waitlisted) Unwrap() error { return e.refusal }

// onlyWaitlisted reports whether err is such a refusal, however wrapped, and is joined with no other error.
func onlyWaitlisted(err error) bool {
	switch e := err.(type) { //nolint:errorlint // It walks the tree itself.
	case waitlisted:
		return true
	case interface{ Unwrap() error }:
		return onlyWaitlisted(e.Unwrap())
	case interface{ Unwrap() []error }:
		return !slices.ContainsFunc(e.Unwrap(), func(err error) bool { return !onlyWaitlisted(err) })
	case interface{ Errors() []error }: // apimachinery's Aggregate
		return onlyWaitlisted(errors.Join(e.Errors()...))
	}
	return false
}

// A visit is one wrapped Reconcile.
type visit struct {
	list    *Waitlist
	req     reconcile.Request
	forTurn bool // a turn was waiting for it

	// Waitlist.mu guards these.
	asked []*place
	over  bool
}

type visitKey struct{}

// visitIn returns the wrapped Reconcile that ctx belongs to, if that is still running.
func visitIn(ctx context.Context) *visit {
	v, ok := ctx.Value(visitKey{}).(*visit)
	if !ok {
		return nil
	}
	v.list.mu.Lock()
	defer v.list.mu.Unlock()
	if v.over {
		return nil
	}
	return v
}

func (w *Waitlist) begin(req reconcile.Request) (*visit, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.running == nil {
		return nil, failure("waitlist", invalid("it is not a source of this controller: add WatchesRawSource(waitlist) to the builder"))
	}
	return &visit{list: w, req: req, forTurn: slices.ContainsFunc(w.places[req], func(p *place) bool { return p.turns != nil })}, nil
}

func (v *visit) end(succeeded bool) {
	v.list.mu.Lock()
	defer v.list.mu.Unlock()
	if v.over = true; succeeded {
		v.list.giveUpLocked(v.req, func(p *place) bool { return !slices.Contains(v.asked, p) })
	}
}

// giveUp gives up the request's places for any of these keys.
func (v *visit) giveUp(locks []*Lock) {
	v.list.mu.Lock()
	defer v.list.mu.Unlock()
	v.list.giveUpLocked(v.req, func(p *place) bool { return p.overlaps(locks) })
}

// ask calls try, with the turns that have been kept for locks, and keeps a place for them if it is refused.
// While that place waits, asking again needs no request, unless always is set.
func (v *visit) ask(ctx context.Context, locks []*Lock, always bool, try func(turns) error) error {
	if len(locks) == 0 {
		return try(nil)
	}
	waiting, kept, err := v.lookUp(locks)
	if err != nil {
		return err
	}
	if waiting != nil && !always {
		return waitlisted{waiting.refusal()}
	}
	defer kept.release(ctx)
	if err = try(kept); err == nil && waiting != nil {
		v.giveUp(locks)
	}
	if errors.Is(err, ErrHeld) && ctx.Err() == nil && v.keepPlace(ctx, locks) {
		return waitlisted{err}
	}
	return err
}

// lookUp returns the request's place for locks if that is waiting. If it has stopped waiting, lookUp takes it
// off the list, and returns its turns or its error.
func (v *visit) lookUp(locks []*Lock) (waiting *place, kept turns, err error) {
	w := v.list
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, p := range w.places[v.req] {
		switch {
		case !p.isFor(locks):
		case p.turns == nil && p.err == nil:
			waiting, v.asked = p, append(v.asked, p)
		default:
			kept, err, p.turns = p.turns, p.err, nil
		}
	}
	w.giveUpLocked(v.req, func(p *place) bool { return p != waiting && p.overlaps(locks) })
	return waiting, kept, err
}

func (v *visit) keepPlace(ctx context.Context, locks []*Lock) bool {
	w := v.list
	w.mu.Lock()
	defer w.mu.Unlock()
	if v.over || w.running.Err() != nil {
		return false
	}
	if !slices.ContainsFunc(w.places[v.req], func(p *place) bool { return p.isFor(locks) }) {
		p := w.newPlaceLocked(ctx, v.req, locks)
		w.places[v.req], v.asked = append(w.places[v.req], p), append(v.asked, p)
	}
	return true
}

func (w *Waitlist) giveUpLocked(req reconcile.Request, unwanted func(*place) bool) {
	left := slices.DeleteFunc(w.places[req], func(p *place) bool {
		if !unwanted(p) {
			return false
		}
		p.endLocked()
		return true
	})
	if w.places[req] = left; len(left) == 0 {
		delete(w.places, req)
	}
}

func (w *Waitlist) enqueue(req reconcile.Request) {
	if queue, ok := w.queue.(priorityqueue.PriorityQueue[reconcile.Request]); ok {
		queue.AddWithOpts(priorityqueue.AddOpts{Priority: ptr.To(turnPriority)}, req)
		return
	}
	w.queue.Add(req)
}
