package sim_test

import (
	"context"
	"flag"
	"fmt"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/memstore"
	"github.com/leaselock/leaselock/internal/testing/release"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

var (
	schedules = flag.Uint64("schedules", 0, "how many schedules to run (default 20, or 4 with -short)")
	firstSeed = flag.Uint64("seed", 1, "the first schedule's seed")
	mixed     = flag.Bool("mixed", false, "run half of the processes on the releases, built from git")
)

func TestMain(m *testing.M) {
	flag.Parse()
	if *schedules == 0 {
		*schedules = usualSchedules
		if testing.Short() {
			*schedules = shortSchedules
		}
	}
	if *mixed {
		release.Relaunch()
	}
	klog.SetLogger(logr.Discard())
	ctrllog.SetLogger(logr.Discard())
	debug.SetGCPercent(1000) // The heap is tiny, and nearly all garbage.
	m.Run()
}

const (
	usualSchedules, shortSchedules = 20, 4

	namespace  = "sim"
	operatorID = 1000

	faultyTime = 10 * time.Second
	maxDelay   = 4 * time.Second // of a request, and of the work in a hold
	maxTTL     = 4 * time.Second
	maxSkew    = 2 * time.Second

	// serveBound is the time after the last fault by which every waiter must have had its last turn: the last
	// late request lands, and on each of two keys a hold of nobody's expires and a queue of the dead is passed.
	serveBound = maxDelay + 2*(maxTTL+maxTTL)
)

type totals struct{ requests, faults, crashes, holds, losses, claims, handOvers, turns, names, batched atomic.Int64 }

type clockSort int

const (
	noClock clockSort = iota
	nodeClocks
	proxyClocks
	serverClock
)

// hazards is what a schedule has besides a faulty network and crashes.
type hazards struct {
	wrongClock                                     clockSort
	staleReads, proxyAnswers, webhook              bool
	gitOps, stateLock, finalizers, operator, names bool
	// the releases; format 1 survives none of the others but stale reads
	released bool
}

func chooseHazards(d *dice) hazards {
	if *mixed {
		return hazards{released: true, staleReads: d.oneIn(2), operator: d.oneIn(3)}
	}
	h := hazards{
		wrongClock: clockSort(d.below(4)), staleReads: d.oneIn(2), proxyAnswers: d.oneIn(2), webhook: d.oneIn(8),
		gitOps: d.oneIn(5), stateLock: d.oneIn(5), finalizers: d.oneIn(4), operator: d.oneIn(2),
	}
	h.names = !h.staleReads && d.oneIn(3) // A registration is only as good as the read that confirms it.
	return h
}

// world is one schedule. Its seed fixes the cast, the work, the faults and the library's own random numbers.
type world struct {
	history
	t      *testing.T
	seed   uint64
	totals *totals
	store  memstore.Store
	stored map[string]*coordinationv1.Lease // the last write to each Lease, for admit
	taps   []*testenv.Tap
	gone   sync.Map // the identities of processes that have ended
	actors sync.WaitGroup

	hazards    hazards
	keys       []string
	limits     []int // of the Locks on each key
	faultRate  int   // percent of requests
	quickHolds int   // one hold in this many is long
	luck       int   // one join in this many is followed by a freeze or a cut-off
	bursts     bool
	pause      time.Duration // the longest between two pieces of an actor's work
}

func (w *world) calm() bool { return time.Since(w.start) >= faultyTime }

// whileFaulty cuts d short, so that it ends when the faults do.
func (w *world) whileFaulty(d time.Duration) time.Duration {
	return min(d, faultyTime-time.Since(w.start))
}

func leaseKey(name string) types.NamespacedName {
	return types.NamespacedName{Namespace: namespace, Name: name}
}

func (w *world) run(t *testing.T) {
	d := newDice(w.seed, 0)
	w.t, w.start, w.inside, w.stored = t, time.Now(), map[string][]insider{}, map[string]*coordinationv1.Lease{}
	w.store.Mutate, w.hazards = w.admit, chooseHazards(d)
	w.keys, w.limits = []string{"x", "y"}[:1+d.below(2)], [][]int{{0}, {0}, {2}, {0, 64, 64}, {0, 2, 3}}[d.below(5)]
	w.faultRate, w.quickHolds, w.luck, w.pause = 2+d.below(35), 4+d.below(12), 4+d.below(20), time.Second+
		d.upTo(time.Second)
	w.bursts = d.oneIn(2)
	if w.bursts {
		w.keys, w.faultRate = w.keys[:1], w.faultRate/3
	}
	ctx, cancel := context.WithTimeout(logr.NewContext(t.Context(), logr.Discard()), faultyTime+serveBound)
	defer cancel()
	w.startOthers(chance.With(ctx, newDice(w.seed, 1).uint64))

	id, running := uint64(0), make([]*process, 3)
	start := func(i int) {
		id++
		running[i] = w.spawn(ctx, id)
	}
	for i := range running {
		start(i)
	}
	for time.Sleep(d.upTo(faultyTime)); !w.calm(); time.Sleep(d.upTo(faultyTime)) {
		if i := d.below(len(running)); d.oneIn(2) {
			running[i].net.cutOff(w.whileFaulty(d.upTo(2 * maxTTL)))
		} else {
			running[i].crash()
			start(i)
		}
	}
	time.Sleep(time.Until(w.start.Add(faultyTime + serveBound)))
	w.actors.Wait()
	if w.hazards.names {
		w.checkRenamerHasAName()
	}
	w.checkQuiet()
}

func (w *world) startOthers(ctx context.Context) {
	if w.hazards.names {
		names, err := w.connect(w.config(&network{world: w}, testenv.Clocks{}, false), false).
			NewRegistry(nameFormat.EntityType)
		w.must(err)
		w.must(names.Register(ctx, namespace, "a", renamer))
	}
	if w.hazards.gitOps {
		w.meanwhile(2, 2*time.Second, w.gitOps)
	}
	if w.hazards.stateLock {
		w.meanwhile(3, 2*time.Second, w.stateLock)
	}
	if w.hazards.finalizers {
		w.meanwhile(4, time.Second, w.finalize)
	}
	if w.hazards.operator {
		w.meanwhile(5, time.Second, w.operate(ctx, w.newProcess(operatorID, "operator")))
	}
}

// checkQuiet finds timers and watches that are left. The bubble itself finds blocked goroutines.
func (w *world) checkQuiet() {
	requests := func() (n int) {
		for _, tap := range w.taps {
			n += tap.Count()
		}
		return n
	}
	synctest.Wait()
	before := requests()
	time.Sleep(time.Minute)
	synctest.Wait()
	if requests() != before || w.store.Watches() != 0 {
		w.violate("requests or watches went on after the last Release")
	}
}

func (w *world) check(t *testing.T, name string, run func(*world, *testing.T)) {
	defer func() {
		if left := recover(); left != nil {
			stacks := make([]byte, 1<<20)
			w.violations = append(w.violations, fmt.Sprint("VIOLATION: ", left),
				string(stacks[:runtime.Stack(stacks, true)]))
		}
		w.checkLinearizable()
		if len(w.violations) > 0 {
			t.Fatalf("go test ./internal/testing/sim -run %s -cpu 1 -seed %d -schedules 1 -mixed=%v\n%+v\n%v",
				name, w.seed, *mixed, w.hazards, &w.history)
		}
	}()
	synctest.Test(t, func(t *testing.T) { run(w, t) })
}

// simulate runs the schedules on all cores, and then report.
func simulate(t *testing.T, run func(*world, *testing.T), report func(*totals)) {
	t.Helper()
	var sum totals
	var next atomic.Uint64
	var failed atomic.Bool
	name, start := t.Name(), time.Now()
	t.Cleanup(func() {
		t.Logf("%d schedules, %.0f a second", *schedules, float64(*schedules)/time.Since(start).Seconds())
		report(&sum)
	})
	for range runtime.GOMAXPROCS(0) {
		t.Run("worker", func(t *testing.T) {
			t.Parallel()
			defer func() { failed.CompareAndSwap(false, t.Failed()) }()
			for n := next.Add(1); n <= *schedules && !failed.Load(); n = next.Add(1) {
				(&world{seed: *firstSeed + n - 1, totals: &sum}).check(t, name, run)
			}
		})
	}
}

func TestSimulation(t *testing.T) {
	simulate(t, (*world).run, func(sum *totals) {
		t.Logf("%d requests, %d faults, %d crashes, %d holds (%d lost), %d hand-overs, %d turns, %d Claim terms, "+
			"%d uses of names, %d batched holds", sum.requests.Load(), sum.faults.Load(), sum.crashes.Load(),
			sum.holds.Load(),
			sum.losses.Load(), sum.handOvers.Load(), sum.turns.Load(), sum.claims.Load(), sum.names.Load(),
			sum.batched.Load())
		rarest := min(sum.crashes.Load(), sum.losses.Load(), sum.claims.Load(), sum.turns.Load(), sum.handOvers.Load())
		if *schedules >= usualSchedules && !t.Failed() && rarest == 0 {
			t.Error("the schedules are too gentle to show anything")
		}
	})
}
