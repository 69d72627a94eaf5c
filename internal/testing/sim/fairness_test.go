package sim_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/testing/testenv"
	"github.com/leaselock/leaselock/internal/txn"
)

const (
	// rivalsWork is the shortest hold here, which bounds how many can pass in a given time.
	rivalsWork = 30 * time.Millisecond
	// roundTrips is how many of its own round trips a waiter may be overtaken for: it reads, loses two races and
	// joins. Then it may be passed, hear of that, and join again a few times, until its allowance covers a round trip.
	roundTrips = 24
)

// runUnequal has Clients at steadily unequal distances from the server take one key over and over. Nothing fails.
// It counts how often a waiter is overtaken by callers who came after it, while those keep running.
func (w *world) runUnequal(t *testing.T) {
	d := newDice(w.seed, 0)
	w.t, w.start, w.inside = t, time.Now(), map[string][]insider{}
	limits := [][]int{{0}, {64}, {2}, {0, 64, 64}, {0, 2, 3}}[d.below(5)]
	rivals, stop := context.WithCancel(t.Context())
	race := &race{world: w}
	for id := range 2 + d.uint64()%2 {
		l, limit, _ := race.join(1+id, d.upTo(3*time.Millisecond), limits)
		do := []func(context.Context, leaselock.Locker, func(context.Context) error) error{
			leaselock.Do, leaselock.TryDo,
		}[d.below(2)]
		own := newDice(w.seed, 1+id)
		ctx := chance.With(rivals, own.uint64)
		w.actors.Go(func() {
			for txn.Sleep(ctx, own.upTo(20*time.Millisecond)) {
				_ = do(ctx, l, race.section(l, limit, w.tick(), rivalsWork+own.upTo(rivalsWork)))
			}
		})
	}

	oneWay := []time.Duration{10, 75, 200, 500}[d.below(4)] * time.Millisecond
	l, limit, ctx := race.join(9, oneWay, limits)
	for range 2 {
		time.Sleep(d.upTo(200 * time.Millisecond))
		began := w.tick()
		race.watch(began)
		limited, cancel := context.WithTimeout(ctx, time.Minute)
		err := leaselock.Do(limited, l, func(ctx context.Context) error {
			if n, most := race.watch(0), 4+3*int(roundTrips*2*oneWay/rivalsWork); n > most {
				w.violate(fmt.Sprintf("a waiter %v away was overtaken %d times, and not %d at most", oneWay, n, most))
			}
			return race.section(l, limit, began, rivalsWork)(ctx)
		})
		cancel()
		if err != nil {
			w.violate(fmt.Sprintf("a waiter %v away was not served: %v", oneWay, err))
			break
		}
	}
	stop()
	w.actors.Wait()
	time.Sleep(time.Minute)
	w.checkQuiet()
}

// A race counts those who overtake one waiter.
type race struct {
	*world
	since, overtaken atomic.Int64
}

// watch begins to count those who come after this tick, and returns the count so far.
func (r *race) watch(since int64) int {
	r.since.Store(since)
	return int(r.overtaken.Swap(0))
}

func (r *race) join(id uint64, oneWay time.Duration, limits []int) (*leaselock.Lock, int, context.Context) {
	d := newDice(r.seed, 10*id)
	n := &network{world: r.world, id: id, latency: oneWay, onJoin: func() {}}
	c := r.connect(r.config(n, testenv.Clocks{}, true), false, leaselock.WithLogger(logr.Discard()))
	limit := limits[d.below(len(limits))]
	l, err := c.NewLock(leaseKey("x"))
	if limit > 0 {
		l, err = c.NewSemaphore(leaseKey("x"), limit)
	}
	r.must(err)
	return l, limit, chance.With(r.t.Context(), d.uint64)
}

func (r *race) section(l *leaselock.Lock, limit int, began int64, work time.Duration) func(context.Context) error {
	return func(ctx context.Context) error {
		r.totals.holds.Add(1)
		if since := r.since.Load(); since > 0 && began > since {
			r.overtaken.Add(1)
		}
		g := grant{limit: limit}
		g.slot, _ = l.Slot(ctx)
		r.begin("a caller", "x", g, func() bool { return ctx.Err() == nil })
		time.Sleep(work)
		return nil
	}
}

func TestUnequalLatencies(t *testing.T) {
	simulate(t, (*world).runUnequal, func(sum *totals) {
		t.Logf("%d requests, %d holds", sum.requests.Load(), sum.holds.Load())
	})
}

// runBatches has Clients that always have a backlog take one key in batches, and times a waiter behind them.
func (w *world) runBatches(t *testing.T) {
	const batch, work, perHandOver = 250 * time.Millisecond, 40 * time.Millisecond, 50 * time.Millisecond
	d := newDice(w.seed, 0)
	w.t, w.start, w.inside = t, time.Now(), map[string][]insider{}
	rivals, stop := context.WithCancel(t.Context())
	race, clients := &race{world: w}, 1+d.below(4)
	for id := range clients {
		n := &network{world: w, id: d.uint64(), onJoin: func() {}}
		c := w.connect(w.config(n, testenv.Clocks{}, true), false, leaselock.WithLogger(logr.Discard()))
		l, err := c.NewLock(leaseKey("x"), leaselock.WithBatching(batch))
		w.must(err)
		for range 1 + id%3 {
			own := newDice(w.seed, d.uint64())
			ctx := chance.With(rivals, own.uint64)
			w.actors.Go(func() {
				for ctx.Err() == nil {
					_ = leaselock.Do(ctx, l, race.section(l, 0, 0, own.upTo(work)))
				}
			})
		}
	}
	l, limit, ctx := race.join(9, 0, []int{0, 64})
	for range 3 {
		time.Sleep(d.upTo(time.Second))
		// The Client that has the Lease when the waiter joins may have begun another batch by then.
		limited, cancel := context.WithTimeout(ctx, time.Duration(clients+1)*(batch+work+perHandOver))
		if err := leaselock.Do(limited, l, race.section(l, limit, 0, 0)); err != nil {
			w.violate(fmt.Sprintf("a waiter behind %d batches waited too long: %v", clients, err))
		}
		cancel()
	}
	stop()
	w.actors.Wait()
	time.Sleep(time.Minute)
	w.checkQuiet()
}

func TestWaitsBehindBatches(t *testing.T) {
	simulate(t, (*world).runBatches, func(sum *totals) {
		t.Logf("%d requests, %d holds", sum.requests.Load(), sum.holds.Load())
	})
}
