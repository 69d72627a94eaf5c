package sim_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/testing/testenv"
	"github.com/leaselock/leaselock/internal/txn"
)

const (
	window  = maxTTL / 3
	maxKeep = 2 * time.Second // the Locks' WithMaxHold
	// finishBound is the time after the last fault by which every request must have finished. A back-off that has
	// grown during the faults takes most of it.
	finishBound = 90 * time.Second
	// Once the faults have stopped, a request may take this many reconciles for each ask and each failure of its own,
	// and all may take this many writes for each reconcile.
	runsPerAsk, writesPerRun = 4, 25
	// maxFailuresInTime is how often the controller's back-off, which doubles from 5 ms, lets a request fail in a
	// schedule, and a few more for the events that it gets.
	maxFailuresInTime = 15 + 5
)

// A replica is a process that runs a real controller with a Waitlist.
type replica struct {
	*fleet
	identity string
	batches  bool
	client   *leaselock.Client
	net      *network
	queue    workqueue.TypedRateLimitingInterface[reconcile.Request]
	jobs     map[string]*job
}

// A fleet is one schedule of controllers.
type fleet struct {
	*world
	replicas   []*replica
	newProgram func(*dice) program

	activity sync.Mutex
	active   map[string]time.Time // by identity and key: when code last entered or left
	depth    map[string]int       // likewise: how much is inside
}

func (r *replica) lockFor(key string, limit int) *leaselock.Lock {
	opts := []leaselock.Option{leaselock.WithMaxHold(maxKeep)}
	if r.batches {
		opts = append(opts, leaselock.WithBatching(100*time.Millisecond))
	}
	l, err := r.client.NewLock(leaseKey(key), opts...)
	if limit > 0 {
		l, err = r.client.NewSemaphore(leaseKey(key), limit, leaselock.WithMaxHold(maxKeep))
	}
	r.must(err)
	return l
}

// inside checks a section against the others of its key, and counts it as going until leave is called.
func (r *replica) inside(key string, g grant, going func() bool) (leave func()) {
	r.totals.holds.Add(1)
	var over atomic.Bool
	r.begin(r.identity, key, g, func() bool { return !over.Load() && going() })
	note := func(change int) {
		r.activity.Lock()
		defer r.activity.Unlock()
		r.depth[r.identity+key] += change
		r.active[r.identity+key] = time.Now()
	}
	note(1)
	return func() {
		over.Store(true)
		note(-1)
	}
}

func (f *fleet) startReplica(ctx context.Context, id uint64) {
	d := newDice(f.seed, 10*id)
	r := &replica{fleet: f, identity: fmt.Sprint("p", id), batches: d.oneIn(3), jobs: map[string]*job{}}
	r.net = &network{world: f.world, id: id, onJoin: func() {}}
	r.client = f.connect(f.config(r.net, testenv.Clocks{}, true), false,
		leaselock.WithIdentity(r.identity), leaselock.WithTTL(maxTTL), leaselock.WithLogger(logr.Discard()))
	for i := range 1 + d.below(5) {
		j := &job{replica: r, name: fmt.Sprint(r.identity, ".", i), dice: newDice(f.seed, 1000*id+uint64(i))}
		j.program, j.panics = f.newProgram(d), d.oneIn(4)
		j.failures = []int{0, 0, 0, 0, 1, 3, -1}[d.below(7)]
		r.jobs[j.name] = j
	}

	waits, queues := leaselock.NewWaitlist(), make(chan workqueue.TypedRateLimitingInterface[reconcile.Request])
	c, err := controller.NewUnmanaged("sim", controller.Options{
		SkipNameValidation: ptr.To(true), Logger: logr.Discard(),
		UsePriorityQueue: ptr.To(d.oneIn(2)), MaxConcurrentReconciles: 1 + d.below(8),
		RateLimiter: workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](5*time.Millisecond,
			time.Minute),
		Reconciler: waits.Wrap(reconcile.Func(func(
			ctx context.Context, req reconcile.Request,
		) (reconcile.Result, error) {
			if j := r.jobs[req.Name]; j != nil {
				return reconcile.Result{}, j.reconcile(ctx)
			}
			time.Sleep(f.whileFaulty(3 * time.Second)) // Other work keeps a worker from its turns.
			return reconcile.Result{}, nil
		})),
	})
	f.must(err)
	f.must(c.Watch(waits))
	f.must(c.Watch(source.Func(func(
		_ context.Context, q workqueue.TypedRateLimitingInterface[reconcile.Request],
	) error {
		queues <- q
		return nil
	})))
	go func() { _ = c.Start(ctx) }()
	r.queue = <-queues
	f.replicas = append(f.replicas, r)
	for _, name := range slices.Sorted(maps.Keys(r.jobs)) {
		r.plan(d, r.jobs[name])
	}
}

func (r *replica) add(name string) {
	r.queue.Add(reconcile.Request{NamespacedName: types.NamespacedName{Name: name}})
}

// plan sets the times at which a request arrives, and perhaps changes its mind or is deleted. Many arrive just as
// the faults stop, so that they meet each other when their costs are counted.
func (r *replica) plan(d *dice, j *job) {
	arrives := d.upTo(faultyTime)
	if d.oneIn(2) {
		arrives = faultyTime - d.upTo(20*time.Millisecond)
	}
	time.AfterFunc(arrives, func() { r.add(j.name) })
	time.AfterFunc(d.upTo(faultyTime), func() { r.add("other work " + j.name) })
	if !d.oneIn(3) {
		return
	}
	other, deleted := r.newProgram(d), d.oneIn(2)
	time.AfterFunc(arrives+d.upTo(faultyTime-arrives+1), func() {
		j.mu.Lock()
		j.program, j.deleted = other, deleted
		j.mu.Unlock()
		r.add(j.name)
	})
}

// block is a blocking caller, who keeps coming while any request has yet to finish. next says which key it takes,
// and for how long.
func (f *fleet) block(ctx context.Context, id uint64, next func(*dice) (key string, work time.Duration)) {
	d := newDice(f.seed, 10*id)
	r := &replica{fleet: f, identity: fmt.Sprint("blocking", id)}
	r.client = f.connect(f.config(&network{world: f.world, id: id, onJoin: func() {}}, testenv.Clocks{}, true), false,
		leaselock.WithIdentity(r.identity), leaselock.WithTTL(maxTTL), leaselock.WithLogger(logr.Discard()))
	ctx = chance.With(ctx, d.uint64)
	f.actors.Go(func() {
		for ctx.Err() == nil && f.unfinished() != nil {
			key, work := next(d)
			_ = leaselock.Do(ctx, r.lockFor(key, 0), func(ctx context.Context) error {
				defer r.inside(key, grant{}, func() bool { return ctx.Err() == nil })()
				time.Sleep(work)
				return nil
			})
		}
	})
}

// anyKey is the work of a blocking caller whose holds are brief once the faults have stopped.
func (f *fleet) anyKey(d *dice) (key string, work time.Duration) {
	key, work = f.keys[d.below(len(f.keys))], d.upTo(200*time.Millisecond)
	if !f.calm() {
		time.Sleep(f.whileFaulty(d.upTo(time.Second)))
		work = d.upTo(maxKeep)
	}
	return key, work
}

func (f *fleet) eachJob(do func(*job)) {
	for _, r := range f.replicas {
		for _, j := range r.jobs {
			j.mu.Lock()
			do(j)
			j.mu.Unlock()
		}
	}
}

func (f *fleet) unfinished() (found *job) {
	f.eachJob(func(j *job) {
		if !j.finished && !j.deleted && j.failures >= 0 {
			found = j
		}
	})
	return found
}

// watchIdleLocks finds a Lock that stays on its Lease for too long with nobody inside.
func (f *fleet) watchIdleLocks(ctx context.Context) {
	const slack = 200 * time.Millisecond
	firstSeen := map[string]time.Time{}
	for txn.Sleep(ctx, slack) {
		for _, key := range f.keys {
			lease, err := f.store.Get(leaseKey(key), 0)
			if err != nil {
				continue
			}
			for _, h := range record.Parse(lease).Holdings {
				if _, known := firstSeen[h.Holder]; !known {
					firstSeen[h.Holder] = time.Now()
				}
				f.activity.Lock()
				idle := min(time.Since(firstSeen[h.Holder]), time.Since(f.active[h.Name()+key]))
				empty := h.Kind == record.Lock && f.depth[h.Name()+key] == 0
				f.activity.Unlock()
				if empty && idle > max(window, maxKeep)+slack {
					f.violate("a lock was kept idle for too long: " + key + " by " + h.Name())
					return
				}
			}
		}
	}
}

func (f *fleet) writes() (n int) {
	for _, tap := range f.taps[:len(f.replicas)] {
		n += tap.Writes()
	}
	return n
}

// runFleet has schedule start the controllers, and wait for as long as they may take. It checks what holds for
// every fleet.
func (w *world) runFleet(t *testing.T, d *dice, schedule func(context.Context, *fleet)) {
	w.t, w.start, w.inside = t, time.Now(), map[string][]insider{}
	if d.oneIn(2) {
		w.faultRate = 2 + d.below(15)
	}
	f := &fleet{world: w, active: map[string]time.Time{}, depth: map[string]int{}}
	ctx, stop := context.WithCancel(logr.NewContext(t.Context(), logr.Discard()))
	if w.faultRate == 0 { // Otherwise a release may fail, and leave a hold to expire.
		go f.watchIdleLocks(ctx)
	}
	schedule(ctx, f)
	if j := f.unfinished(); j != nil {
		w.violate(fmt.Sprintf("a request did not finish: %s %+v", j.name, j.program))
	}

	// A work queue that is stopped with a request ready leaves a goroutine, so let it run dry first.
	f.eachJob(func(j *job) { j.deleted = true })
	time.Sleep(2 * time.Minute)
	stop()
	w.actors.Wait()
	time.Sleep(time.Minute)
	w.checkQuiet()
}

func (w *world) runControllers(t *testing.T) {
	d := newDice(w.seed, 0)
	w.keys, w.limits = []string{"x", "y", "z"}[:1+d.below(3)], [][]int{{0}, {0, 64}, {0, 2, 3}}[d.below(3)]
	w.runFleet(t, d, func(ctx context.Context, f *fleet) {
		f.newProgram = func(d *dice) program { return newProgram(d, f.keys, f.limits) }
		for id := range 1 + d.uint64()%3 {
			f.startReplica(ctx, 1+id)
		}
		for id := range d.uint64() % 3 {
			f.block(ctx, 5+id, f.anyKey)
		}
		time.Sleep(faultyTime)
		writesBefore := f.writes()
		time.Sleep(finishBound)
		f.checkCosts(f.writes() - writesBefore)
	})
}

func (f *fleet) checkCosts(writes int) {
	runs := 0
	f.eachJob(func(j *job) {
		runs += j.calmRuns + j.calmRenewals + 1
		f.totals.turns.Add(int64(j.calmRuns))
		if j.finished && j.calmRuns > runsPerAsk*len(j.program)*(1+j.failed)+1 {
			f.violate(fmt.Sprintf("too many reconciles: %d of %s %+v", j.calmRuns, j.name, j.program))
		}
		if j.failed > maxFailuresInTime {
			f.violate(fmt.Sprintf("a failing request did not back off: %s failed %d times", j.name, j.failed))
		}
	})
	if writes > writesPerRun*runs {
		f.violate(fmt.Sprintf("too many writes: %d in %d reconciles", writes, runs))
	}
}

func TestControllers(t *testing.T) {
	simulate(t, (*world).runControllers, func(sum *totals) {
		t.Logf("%d requests, %d faults, %d sections, %d reconciles after the faults",
			sum.requests.Load(), sum.faults.Load(), sum.holds.Load(), sum.turns.Load())
	})
}
