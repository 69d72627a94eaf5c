package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/leaselock/leaselock"
)

const holdTime = 2 * time.Millisecond

var runs = flag.Int("runs", 5, "how many runs to take the median of, where a run is long")

// referee is the critical section, and checks exclusion.
type referee struct {
	hold             time.Duration
	limit            int
	inside, overlaps atomic.Int32
}

func (f *referee) section() {
	if int(f.inside.Add(1)) > f.limit {
		f.overlaps.Add(1)
	}
	time.Sleep(f.hold)
	f.inside.Add(-1)
}

// result is one timed run.
type result struct {
	took              time.Duration
	requests, watches int

	// These are for a loop.
	acquisitions           int
	longestWait            time.Duration
	fewestTurns, mostTurns int
}

// play runs body for all contenders at once.
func (r *rig) play(
	l lock, all []contender, hold time.Duration, body func(i int, c contender, section func()) error,
) (result, error) {
	f := referee{hold: hold, limit: l.limit}
	var group errgroup.Group
	requests, watches, start := r.tap.Count(), r.tap.Count("watch"), time.Now()
	for i, c := range all {
		group.Go(func() error { return body(i, c, f.section) })
	}
	err := group.Wait()
	if f.overlaps.Load() > 0 {
		err = errors.Join(err, errors.New("too many holders at once"))
	}
	return result{took: time.Since(start), requests: r.tap.Count() - requests, watches: r.tap.Count("watch") - watches},
		err
}

// once has every contender enter once.
func (r *rig) once(ctx context.Context, l lock, all []contender, hold time.Duration) (result, error) {
	return r.play(l, all, hold, func(_ int, c contender, section func()) error { return c(ctx, section) })
}

// arrive has n new contenders arrive at a new lock, several times over, taking turns between the locks.
// It prints and returns each lock's median. A failure of ours ends the work; a peer's is counted.
func (r *rig) arrive(ctx context.Context, locks []lock, n, runs int, hold time.Duration) (map[string]result, error) {
	results, failures := map[string][]result{}, make([]atomic.Int32, len(locks))
	for range runs {
		for i, l := range locks {
			var res result
			all, err := l.contenders(ctx, r, n)
			if err == nil {
				res, err = r.play(l, all, hold, func(_ int, c contender, section func()) error {
					err := c(ctx, section)
					if err == nil || l.name == ours.name || ctx.Err() != nil {
						return err
					}
					failures[i].Add(1)
					return nil
				})
			}
			r.hangUp()
			if err != nil {
				return nil, fmt.Errorf("%s: %w", l.name, err)
			}
			results[l.name] = append(results[l.name], res)
		}
	}
	medians := map[string]result{}
	for i, l := range locks {
		sorted := results[l.name]
		medians[l.name] = median(sorted)
		row(l.name, fmt.Sprintf("%4d: %s; runs of %.0f to %.0f ms; %d failed in all",
			n, medians[l.name].describe(n), millis(sorted[0].took), millis(sorted[runs-1].took), failures[i].Load()))
	}
	return medians, nil
}

// median sorts results.
func median(results []result) result {
	slices.SortFunc(results, func(a, b result) int { return cmp.Compare(a.took, b.took) })
	return results[len(results)/2]
}

func per(a, b int) float64 { return float64(a) / float64(b) }

func millis(d time.Duration) float64 { return d.Seconds() * 1000 }

func (res result) describe(acquisitions int) string {
	text := fmt.Sprintf("%9.2f ms in all, %7.2f ms each", millis(res.took), millis(res.took)/float64(acquisitions))
	if res.requests > 0 {
		text += fmt.Sprintf(", %.2f requests each", per(res.requests, acquisitions))
	}
	return text
}

// alone runs each lock with one contender. It takes turns between them, so that all see the same machine, and
// prints and returns each one's median. The floor must be among them.
func (r *rig) alone(ctx context.Context, locks []lock) (map[string]result, error) {
	defer r.hangUp()
	alone, results := make([][]contender, len(locks)), map[string][]result{}
	for i, l := range locks {
		var err error
		if alone[i], err = l.contenders(ctx, r, 1); err != nil {
			return nil, err
		}
	}
	const rounds, cycles = 40, 25
	for range rounds {
		for i, l := range locks {
			for range cycles {
				res, err := r.once(ctx, l, alone[i], 0)
				if err != nil {
					return nil, err
				}
				results[l.name] = append(results[l.name], res)
			}
		}
	}
	base, medians := median(results[floor.name]).took.Seconds(), map[string]result{}
	for _, l := range locks {
		res := median(results[l.name])
		medians[l.name] = res
		row(l.name, fmt.Sprintf("%.2f ms, %.2fx the floor, %d API requests",
			millis(res.took), res.took.Seconds()/base, res.requests))
	}
	return medians, nil
}

func uncontended(ctx context.Context, r *rig) error {
	medians, err := r.alone(ctx, append([]lock{floor, bareFloor, patches}, r.locks()...))
	if err != nil {
		return err
	}
	atMost("requests", float64(medians[ours.name].requests), 2)
	atMost("times the floor", ratio(medians[ours.name].took, medians[floor.name].took), 1.35)
	return nil
}

func ratio(a, b time.Duration) float64 { return a.Seconds() / b.Seconds() }

func burst(ctx context.Context, r *rig) error {
	medians, err := r.arrive(ctx, r.locks(), 16, 15, holdTime)
	if err == nil && r.peers {
		atLeast("times sooner than customary leaderelection",
			ratio(medians[customary.name].took, medians[ours.name].took), 20)
	}
	return err
}

// crowds fails if any contender of ours does not finish or loses its hold, since Do reports both.
func crowds(sizes ...int) func(context.Context, *rig) error {
	return func(ctx context.Context, r *rig) error {
		ctx, cancel := context.WithTimeout(ctx, 30*time.Minute)
		defer cancel()
		locks := []lock{ours}
		if r.peers {
			locks = append(locks, etcdMutex)
		}
		own := map[int]result{}
		for _, n := range sizes {
			medians, err := r.arrive(ctx, locks, n, *runs, holdTime)
			if err != nil {
				return err
			}
			own[n] = medians[ours.name]
		}
		if big, ok := own[250]; ok {
			atMost("time per acquisition, 250 over 25", ratio(big.took/250, own[25].took/25), 3)
			atMost("requests each at 250", per(big.requests, 250), 15)
		}
		return nil
	}
}

func goroutines(ctx context.Context, r *rig) error {
	defer r.hangUp()
	one, err := ours.contenders(ctx, r, 1)
	if err != nil {
		return err
	}
	// A Client's first use of a key costs one read more.
	if _, err := r.once(ctx, ours, one, holdTime); err != nil {
		return err
	}
	res, err := r.once(ctx, ours, slices.Repeat(one, 100), holdTime)
	if err != nil {
		return err
	}
	row(ours.name, res.describe(100))
	atMost("requests per acquisition", per(res.requests, 100), 1.1)
	atMost("watches", float64(res.watches), 0)
	return nil
}

func reentry(ctx context.Context, r *rig) error {
	defer r.hangUp()
	const n = 200
	for _, kind := range []struct {
		name  string
		opts  []leaselock.Option
		limit float64
	}{
		{"default", nil, 1},
		{"WithRenewBelow(5s)", []leaselock.Option{leaselock.WithRenewBelow(5 * time.Second)}, 0},
	} {
		c, err := r.newClient(kind.opts...)
		if err != nil {
			return err
		}
		l, err := c.NewLock(r.newKey())
		if err != nil {
			return err
		}
		err = leaselock.Do(ctx, l, func(ctx context.Context) error {
			requests, start := r.tap.Count(), time.Now()
			for range n {
				if err := leaselock.Do(ctx, l, func(context.Context) error { return nil }); err != nil {
					return err
				}
			}
			row(kind.name, fmt.Sprint(time.Since(start)/n, " each"))
			atMost("requests", per(r.tap.Count()-requests, n), kind.limit)
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
