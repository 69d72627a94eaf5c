package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/leaselock/leaselock"
)

const (
	loopers  = 16
	loopTime = 10 * time.Second
)

// each returns the time per acquisition in a loop.
func (res result) each() time.Duration { return res.took / time.Duration(max(res.acquisitions, 1)) }

// rounds returns the longest wait in a loop, where a round is the time in which all could have had a turn.
func (res result) rounds() float64 { return ratio(res.longestWait, loopers*res.each()) }

// loopOnce counts a wait that is still going on at the end as a wait.
func (r *rig) loopOnce(ctx context.Context, l lock, hold time.Duration) (result, error) {
	defer r.hangUp()
	all, err := l.contenders(ctx, r, loopers)
	if err != nil {
		return result{}, err
	}
	turns, longest := make([]int, loopers), make([]time.Duration, loopers)
	limited, cancel := context.WithCancel(ctx)
	defer time.AfterFunc(loopTime, cancel).Stop()
	res, err := r.play(l, all, hold, func(i int, c contender, section func()) error {
		for ; limited.Err() == nil; time.Sleep(10 * time.Millisecond) {
			asked := time.Now()
			waited := func() { longest[i] = max(longest[i], time.Since(asked)) }
			if err := c(limited, func() {
				waited()
				turns[i]++
				section()
			}); err != nil {
				waited()
				if limited.Err() == nil || errors.Is(err, leaselock.ErrLost) {
					return err
				}
			}
		}
		return ctx.Err()
	})
	for _, t := range turns {
		res.acquisitions += t
	}
	res.longestWait, res.fewestTurns, res.mostTurns = slices.Max(longest), slices.Min(turns), slices.Max(turns)
	return res, err
}

// loops takes turns between the locks, and prints and returns each one's median run.
func (r *rig) loops(ctx context.Context, locks []lock, hold time.Duration) (map[string]result, error) {
	results := map[string][]result{}
	for range *runs {
		for _, l := range locks {
			res, err := r.loopOnce(ctx, l, hold)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", l.name, err)
			}
			results[l.name] = append(results[l.name], res)
		}
	}
	medians := map[string]result{}
	for _, l := range locks {
		sorted := slices.SortedFunc(slices.Values(results[l.name]), func(a, b result) int {
			return cmp.Compare(a.each(), b.each())
		})
		res := sorted[*runs/2]
		medians[l.name] = res
		row(l.name, fmt.Sprintf("%s; longest wait %.1f rounds; %d to %d turns; runs of %.1f to %.1f ms",
			res.describe(res.acquisitions),
			res.rounds(), res.fewestTurns, res.mostTurns, millis(sorted[0].each()), millis(sorted[*runs-1].each())))
	}
	return medians, nil
}

func loop(ctx context.Context, r *rig) error {
	medians, err := r.loops(ctx, r.locks(), holdTime)
	if err != nil {
		return err
	}
	own := medians[ours.name]
	atMost("requests per acquisition", per(own.requests, own.acquisitions), 3.3)
	atMost("longest wait in rounds", own.rounds(), 2.5)
	if r.peers {
		atLeast("acquisitions over tuned leaderelection's", ratio(medians[tuned.name].each(), own.each()), 1.5)
		atMost("time over that of etcd's mutex", ratio(own.each(), medians[etcdMutex.name].each()), 1.8)
	}
	return nil
}

func farLoop(ctx context.Context, r *rig) error {
	r.delay = 10 * time.Millisecond
	defer func() { r.delay = 0 }()
	_, err := r.loops(ctx, slices.DeleteFunc(r.locks(), func(l lock) bool { return l.name == customary.name }),
		holdTime)
	return err
}
