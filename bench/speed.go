package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/leaselock/leaselock"
)

const holdTime = 2 * time.Millisecond

// referee is the critical section, and checks exclusion.
type referee struct {
	hold             time.Duration
	inside, overlaps atomic.Int32
}

func (f *referee) section() {
	if f.inside.Add(1) != 1 {
		f.overlaps.Add(1)
	}
	time.Sleep(f.hold)
	f.inside.Add(-1)
}

// result is one timed run.
type result struct {
	took              time.Duration
	requests, watches int
}

// play runs body for all contenders at once.
func (r *rig) play(all []contender, hold time.Duration, body func(i int, c contender, section func()) error) (result, error) {
	f := referee{hold: hold}
	var group errgroup.Group
	requests, watches, start := r.tap.Count(), r.tap.Count("watch"), time.Now()
	for i, c := range all {
		group.Go(func() error { return body(i, c, f.section) })
	}
	err := group.Wait()
	if f.overlaps.Load() > 0 {
		err = errors.Join(err, errors.New("two holders at once"))
	}
	return result{time.Since(start), r.tap.Count() - requests, r.tap.Count("watch") - watches}, err
}

// once has every contender enter once.
func (r *rig) once(ctx context.Context, all []contender, hold time.Duration) (result, error) {
	return r.play(all, hold, func(_ int, c contender, section func()) error { return c(ctx, section) })
}

// arrive has n new contenders arrive at a new lock, several times over, taking turns between the locks.
// It prints and returns each lock's median.
func (r *rig) arrive(ctx context.Context, locks []lock, n, runs int) (map[string]result, error) {
	results := map[string][]result{}
	for range runs {
		for _, l := range locks {
			var res result
			all, err := l.contenders(ctx, r, n)
			if err == nil {
				res, err = r.once(ctx, all, holdTime)
			}
			r.hangUp()
			if err != nil {
				return nil, fmt.Errorf("%s: %w", l.name, err)
			}
			results[l.name] = append(results[l.name], res)
		}
	}
	medians := map[string]result{}
	for _, l := range locks {
		sorted := results[l.name]
		medians[l.name] = median(sorted)
		row(l.name, fmt.Sprintf("%4d: %s; runs of %.0f to %.0f ms", n, medians[l.name].describe(n), millis(sorted[0].took), millis(sorted[runs-1].took)))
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

// uncontended takes turns between the locks, so that all see the same machine, and gives each one's median.
func uncontended(ctx context.Context, r *rig) error {
	defer r.hangUp()
	locks := append([]lock{floor, bareFloor, patches}, r.locks()...)
	alone, results := make([][]contender, len(locks)), map[string][]result{}
	for i, l := range locks {
		var err error
		if alone[i], err = l.contenders(ctx, r, 1); err != nil {
			return err
		}
	}
	const rounds, cycles = 40, 25
	for range rounds {
		for i, l := range locks {
			for range cycles {
				res, err := r.once(ctx, alone[i], 0)
				if err != nil {
					return err
				}
				results[l.name] = append(results[l.name], res)
			}
		}
	}
	base := median(results[floor.name]).took.Seconds()
	for _, l := range locks {
		res := median(results[l.name])
		row(l.name, fmt.Sprintf("%.2f ms, %.2fx the floor, %d API requests", millis(res.took), res.took.Seconds()/base, res.requests))
	}
	own := median(results[ours.name])
	atMost("requests", float64(own.requests), 2)
	atMost("times the floor", own.took.Seconds()/base, 1.5)
	return nil
}

func burst(ctx context.Context, r *rig) error {
	medians, err := r.arrive(ctx, r.locks(), 16, 21)
	if err == nil && r.peers {
		atLeast("times sooner than customary leaderelection", medians[customary.name].took.Seconds()/medians[ours.name].took.Seconds(), 15)
	}
	return err
}

// loop counts a wait that is still going on at the end as a wait. A round is the time in which all could have had a turn.
func loop(ctx context.Context, r *rig) error {
	const n = 16
	var requests, rounds float64
	for _, l := range r.locks() {
		all, err := l.contenders(ctx, r, n)
		if err != nil {
			return err
		}
		turns, longest := make([]int, n), make([]time.Duration, n)
		limited, cancel := context.WithTimeout(ctx, 10*time.Second)
		res, err := r.play(all, holdTime, func(i int, c contender, section func()) error {
			for ; limited.Err() == nil; time.Sleep(10 * time.Millisecond) {
				asked := time.Now()
				waited := func() { longest[i] = max(longest[i], time.Since(asked)) }
				if err := c(limited, func() { waited(); turns[i]++; section() }); err != nil {
					if waited(); limited.Err() == nil || errors.Is(err, leaselock.ErrLost) {
						return err
					}
				}
			}
			return ctx.Err()
		})
		cancel()
		r.hangUp()
		if err != nil {
			return err
		}
		total := 0
		for _, t := range turns {
			total += t
		}
		wait := slices.Max(longest).Seconds() / (res.took.Seconds() * per(n, total))
		row(l.name, fmt.Sprintf("%s; longest wait %.0f ms = %.1f rounds; %d to %d turns",
			res.describe(total), millis(slices.Max(longest)), wait, slices.Min(turns), slices.Max(turns)))
		if l.name == ours.name {
			requests, rounds = per(res.requests, total), wait
		}
	}
	atMost("requests per acquisition", requests, 5.5)
	atMost("longest wait in rounds", rounds, 2.5)
	return nil
}

// crowd fails if any contender does not finish or loses its hold, since Do reports both.
func crowd(ctx context.Context, r *rig) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Minute)
	defer cancel()
	locks := []lock{ours}
	if r.peers {
		locks = append(locks, etcdMutex)
	}
	own := map[int]result{}
	for _, size := range []struct{ n, runs int }{{25, 7}, {250, 3}, {1000, 1}} {
		medians, err := r.arrive(ctx, locks, size.n, size.runs)
		if err != nil {
			return err
		}
		own[size.n] = medians[ours.name]
	}
	atMost("time per acquisition, 250 over 25", own[250].took.Seconds()/250/(own[25].took.Seconds()/25), 3)
	atMost("requests each at 250", per(own[250].requests, 250), 15)
	return nil
}

func goroutines(ctx context.Context, r *rig) error {
	defer r.hangUp()
	one, err := ours.contenders(ctx, r, 1)
	if err != nil {
		return err
	}
	// A Client's first use of a key costs one read more.
	if _, err := r.once(ctx, one, holdTime); err != nil {
		return err
	}
	res, err := r.once(ctx, slices.Repeat(one, 100), holdTime)
	if err != nil {
		return err
	}
	row(ours.name, res.describe(100))
	atMost("requests per acquisition", per(res.requests, 100), 2)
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
