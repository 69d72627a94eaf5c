// Package waitlist lets a controller's requests wait for locks without a worker.
//
// A Reconcile is a program that starts from the top each time. So for each request the List remembers the steps:
// what its last reconciles asked for, in order. A step that is refused gets a goal, which is the Leases to have
// before the request runs again. The request has a place in the Client's line for the next Lease of each goal, and a
// turn for each that it has got. When a goal has all its turns, the request is enqueued.
//
// A goal is at first what the one step asked for. If the request then comes back with that turn, and is refused at
// an earlier step, it has shown that it needs both at once. Its goal becomes the Leases of all its steps, which it
// takes in the order of their keys as All does. So each step costs at most two reconciles more.
package waitlist

import (
	"context"
	"sync"

	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock/internal/errs"
)

// turnPriority puts a request whose turn has come ahead of ordinary work, whose priority is zero or less.
const turnPriority = 100

// A Queue is a controller's work queue.
type Queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// A controllerQueue is what every controller gives its sources, with or without priorities. Any other Queue is
// a test's, and may have no method but Add.
type controllerQueue = priorityqueue.PriorityQueue[reconcile.Request]

// A List is the waiting requests of one controller. Its zero value is ready to Start.
type List struct {
	mu       sync.Mutex      // also guards each request, and all that belongs to it
	running  context.Context //nolint:containedctx // It is the controller's lifetime, and nil until Start.
	queue    Queue
	requests map[reconcile.Request]*request
	after    []func() // to call once mu is unlocked, since they run the caller's code
}

// Start connects the List to its controller. When ctx ends, all places and turns are given up.
func (l *List) Start(ctx context.Context, queue Queue) error {
	l.mu.Lock()
	defer l.unlock()
	if l.running != nil {
		return errs.Invalid("it has been started already: make one for each controller")
	}
	l.running, l.queue = ctx, queue
	l.requests = map[reconcile.Request]*request{}
	context.AfterFunc(ctx, func() {
		l.mu.Lock()
		defer l.unlock()
		for _, r := range l.requests {
			r.update()
		}
	})
	return nil
}

// unlock unlocks the List, and then calls what was put off until then.
func (l *List) unlock() {
	after := l.after
	l.after = nil
	l.mu.Unlock()
	for _, f := range after {
		f()
	}
}

// enqueue has r reconciled soon, and ahead of ordinary work if the queue has priorities.
func (l *List) enqueue(r *request) {
	r.boosted = true
	opts := priorityqueue.AddOpts{Priority: ptr.To(turnPriority)}
	if r.failures > 0 {
		opts.After = moment // So it replaces the pending requeue, which would cut the next back-off short.
	}
	l.after = append(l.after, func() {
		if queue, ok := l.queue.(controllerQueue); ok {
			queue.AddWithOpts(opts, r.name)
		} else {
			l.queue.Add(r.name)
		}
	})
}
