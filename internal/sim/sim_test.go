package sim_test

import (
	"context"
	"flag"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	apiruntime "k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testenv"
)

var (
	schedules = flag.Uint64("schedules", 200, "how many schedules to run")
	firstSeed = flag.Uint64("seed", 1, "the first schedule's seed")
)

const (
	faultyTime = 10 * time.Second
	maxDelay   = 4 * time.Second // of a request, and of the work in a hold
	maxTTL     = 4 * time.Second
	maxSkew    = 2 * time.Second

	// serveBound is the time after the last fault by which every waiter must have had its last turn: the last
	// late request lands, and on each of two keys a hold of nobody's expires and a queue of the dead is passed.
	serveBound = maxDelay + 2*(maxTTL+maxTTL)
)

type totals struct{ requests, faults, crashes, holds, losses, claims atomic.Int64 }

// world is one schedule. Its seed fixes the cast, the work and the faults. It cannot fix Go's scheduler or
// the library's jitter, so a failure may need a few runs of its seed to come back.
type world struct {
	history
	t         *testing.T
	seed      uint64
	totals    *totals
	server    *server
	tap       []*testenv.Tap
	keys      []string
	faultRate int // percent of requests

	actors sync.WaitGroup
}

func (w *world) calm() bool { return time.Since(w.start) >= faultyTime }

func leaseKey(name string) types.NamespacedName {
	return types.NamespacedName{Namespace: "sim", Name: name}
}

// process is a Client with two goroutines that share its Locks.
type process struct {
	*world
	net    *network
	client *leaselock.Client
	locks  map[string]*leaselock.Lock
	ttl    time.Duration
	alive  context.Context //nolint:containedctx // It ends at a crash.
	crash  func()
}

func (w *world) spawn(ctx context.Context, id uint64) *process {
	d := newDice(w.seed, 10*id)
	p := &process{world: w, net: &network{world: w, dice: d}, locks: map[string]*leaselock.Lock{}, ttl: maxTTL - time.Duration(d.below(3))*time.Second}
	p.alive, p.crash = context.WithCancel(ctx)
	tap := &testenv.Tap{}
	tap.Set(p.net.carry)
	w.tap = append(w.tap, tap)
	config := func(skew time.Duration) *rest.Config {
		return tap.Wrap(&rest.Config{
			Host: "http://sim.invalid", QPS: -1, ContentConfig: rest.ContentConfig{ContentType: apiruntime.ContentTypeProtobuf},
			Transport: port{w.server, skew * time.Duration(d.below(3)-1)},
		})
	}
	opts := []leaselock.Option{leaselock.WithIdentity("host"), leaselock.WithTTL(p.ttl), leaselock.WithMaxClockSkew(maxSkew)}
	var err error
	if d.oneIn(3) { // It cannot see the server's clock, so its own must be within the allowance.
		p.client, err = leaselock.NewForClientset(coordinationv1client.NewForConfigOrDie(config(maxSkew)), opts...)
	} else {
		p.client, err = leaselock.NewForConfig(config(time.Hour), opts...)
	}
	for _, key := range w.keys {
		if err == nil {
			p.locks[key], err = p.client.NewLock(leaseKey(key), p.sometimes(
				leaselock.WithDeleteOnRelease(), leaselock.WithoutKeepAlive(), leaselock.WithRenewBelow(p.ttl/2))...)
		}
	}
	if err != nil {
		w.t.Fatal(err)
	}
	for i := range uint64(2) {
		w.actors.Go((&actor{process: p, name: fmt.Sprintf("p%d.%d", id, i), dice: newDice(w.seed, 10*id+1+i)}).act)
	}
	return p
}

func (w *world) run(t *testing.T) {
	d := newDice(w.seed, 0)
	w.t, w.start, w.inside, w.server = t, time.Now(), map[string][]func() bool{}, newServer()
	w.keys, w.faultRate = []string{"x", "y"}[:1+d.below(2)], 5+d.below(40)
	ctx, cancel := context.WithTimeout(logr.NewContext(t.Context(), logr.Discard()), faultyTime+serveBound)
	defer cancel()

	id, running := uint64(0), make([]*process, 3)
	start := func(i int) {
		id++
		running[i] = w.spawn(ctx, id)
	}
	for i := range running {
		start(i)
	}
	for time.Sleep(d.upTo(faultyTime)); !w.calm(); time.Sleep(d.upTo(faultyTime)) {
		i := d.below(len(running))
		if d.oneIn(2) {
			running[i].net.cutOff(min(d.upTo(2*maxTTL), faultyTime-time.Since(w.start)))
			continue
		}
		// Nothing that a crashed process sends arrives, so it releases nothing and leaves no queue.
		w.totals.crashes.Add(1)
		running[i].net.cutOff(time.Hour)
		running[i].crash()
		start(i)
	}
	time.Sleep(time.Until(w.start.Add(faultyTime + serveBound)))
	w.actors.Wait()
	w.checkQuiet()
}

// checkQuiet finds timers and watches that are left. The bubble itself finds blocked goroutines.
func (w *world) checkQuiet() {
	requests := func() (n int) {
		for _, tap := range w.tap {
			n += tap.Count()
		}
		return n
	}
	synctest.Wait()
	before := requests()
	time.Sleep(time.Minute)
	synctest.Wait()
	if requests() != before || w.server.watches != 0 {
		w.violate("requests or watches went on after the last Release")
	}
}

func (w *world) check(t *testing.T) {
	defer func() {
		if left := recover(); left != nil {
			w.violations = append(w.violations, fmt.Sprint("VIOLATION: ", left))
		}
		if w.checkLinearizable(); len(w.violations) > 0 {
			t.Fatalf("go test ./internal/sim -seed %d -schedules 1 -count 20\n%v", w.seed, &w.history)
		}
	}()
	synctest.Test(t, w.run)
}

func TestSimulation(t *testing.T) {
	var sum totals
	var next atomic.Uint64
	var failed atomic.Bool
	t.Cleanup(func() {
		t.Logf("%d schedules: %d requests, %d faults, %d crashes, %d holds (%d lost), %d Claim terms", *schedules,
			sum.requests.Load(), sum.faults.Load(), sum.crashes.Load(), sum.holds.Load(), sum.losses.Load(), sum.claims.Load())
		if *schedules >= 100 && !t.Failed() && min(sum.crashes.Load(), sum.losses.Load(), sum.claims.Load()) == 0 {
			t.Error("the schedules are too gentle to show anything")
		}
	})
	for range runtime.GOMAXPROCS(0) {
		t.Run("worker", func(t *testing.T) {
			t.Parallel()
			defer func() { failed.CompareAndSwap(false, t.Failed()) }()
			for n := next.Add(1); n <= *schedules && !failed.Load(); n = next.Add(1) {
				(&world{seed: *firstSeed + n - 1, totals: &sum}).check(t)
			}
		})
	}
}
