package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	recipe "go.etcd.io/etcd/client/v3/experimental/recipes"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

func semaphore(limit int) lock {
	return lock{fmt.Sprint("leaselock, limit ", limit), limit,
		joinWith(func(c *leaselock.Client, key types.NamespacedName) (*leaselock.Lock, error) {
			return c.NewSemaphore(key, limit)
		})}
}

var (
	readLock = lock{"leaselock, read lock", 64,
		joinWith(func(c *leaselock.Client, key types.NamespacedName) (*leaselock.Lock, error) {
			return c.NewReadLock(key)
		})}
	etcdReadLock = lock{"etcd RWMutex recipe, read", 64, joinEtcdReader}
)

func joinEtcdReader(ctx context.Context, r *rig, key types.NamespacedName, _ string) (contender, error) {
	session, err := r.newEtcdSession(ctx)
	if err != nil {
		return nil, err
	}
	mutex := recipe.NewRWMutex(session, "/bench/"+key.Name)
	return func(_ context.Context, section func()) error {
		if err := mutex.RLock(); err != nil {
			return err
		}
		section()
		return mutex.RUnlock()
	}, nil
}

func shares(ctx context.Context, r *rig) error {
	own := []lock{semaphore(1), semaphore(8), readLock}
	locks, readers := own, []lock{readLock}
	if r.peers {
		locks, readers = append(locks, etcdReadLock), append(readers, etcdReadLock)
	}
	medians, err := r.alone(ctx, append([]lock{floor}, locks...))
	if err != nil {
		return err
	}
	for _, l := range own {
		atMost("requests, "+l.name, float64(medians[l.name].requests), 2)
	}
	fmt.Println("  16 readers at once, each holding for 200 ms:")
	_, err = r.arrive(ctx, readers, 16, *runs, 200*time.Millisecond)
	return err
}

func permits(ctx context.Context, r *rig) error {
	const limit, hold = 4, 200 * time.Millisecond
	l := semaphore(limit)
	medians, err := r.loops(ctx, []lock{l}, hold)
	if err == nil {
		res := medians[l.name]
		atLeast("percent of the time that permits are busy",
			100*float64(res.acquisitions)*hold.Seconds()/limit/res.took.Seconds(), 85)
	}
	return err
}

// manyShares gives each share a Client of its own. A renewal is counted when the server has stored it.
func manyShares(ctx context.Context, r *rig) error {
	defer r.hangUp()
	const n = 64
	all, err := semaphore(n).contenders(ctx, r, n)
	if err != nil {
		return err
	}
	var group errgroup.Group
	var lost atomic.Int32
	done := make(chan struct{})
	for _, c := range all {
		inside := make(chan struct{})
		group.Go(func() error {
			defer func() { inside <- struct{}{} }()
			err := c(ctx, func() {
				inside <- struct{}{}
				<-done
			})
			if errors.Is(err, leaselock.ErrLost) {
				lost.Add(1)
				return nil
			}
			return err
		})
		<-inside
		go func() { <-inside }()
	}
	var stored atomic.Int32
	r.tap.Set(countStored(&stored))
	before := r.tap.Count()
	time.Sleep(time.Minute)
	requests := r.tap.Count() - before
	r.tap.Set(nil)
	close(done)
	start := time.Now()
	err = group.Wait()
	row(ours.name, fmt.Sprintf("%d renewals in %d requests; all released at once in %.1f s",
		stored.Load(), requests, time.Since(start).Seconds()))
	atMost("shares lost", float64(lost.Load()), 0)
	atMost("requests per renewal", per(requests, int(stored.Load())), 1.2)
	return err
}

func countStored(n *atomic.Int32) testenv.Hook {
	return func(c testenv.Call) (*http.Response, error) {
		resp, err := c.Send()
		if err == nil && c.Writes() && resp.StatusCode == http.StatusOK {
			n.Add(1)
		}
		return resp, err
	}
}

// readers counts the writes that many readers need to get in.
func readers(ctx context.Context, r *rig) error {
	queued, err := queuedReaders(ctx, r, 20)
	if err != nil {
		return err
	}
	atMost("writes for 20 queued readers of 20 Clients", float64(queued), 30)
	tried, err := tryingReaders(ctx, r, 48)
	if err == nil {
		atMost("writes for 48 tries in one Client", float64(tried), 60)
	}
	return err
}

func queuedReaders(ctx context.Context, r *rig, n int) (writes int, _ error) {
	defer r.hangUp()
	key := r.newKey()
	writer, err := r.newClient()
	if err == nil {
		_, err = writer.Claim(ctx, key, "writer", leaselock.WithoutExpiry())
	}
	var group errgroup.Group
	var inside sync.WaitGroup
	leave := make(chan struct{})
	for i := 0; i < n && err == nil; i++ {
		var c contender
		c, err = readLock.join(ctx, r, key, fmt.Sprint("node-", i))
		if err == nil {
			inside.Add(1)
			group.Go(func() error {
				return c(ctx, func() {
					inside.Done()
					<-leave
				})
			})
		}
	}
	if err != nil {
		return 0, err
	}
	time.Sleep(time.Second)
	before := r.tap.Writes()
	if err := writer.Unclaim(ctx, key, "writer"); err != nil {
		return 0, err
	}
	inside.Wait()
	writes = r.tap.Writes() - before - 1
	close(leave)
	return writes, group.Wait()
}

func tryingReaders(ctx context.Context, r *rig, n int) (writes int, _ error) {
	defer r.hangUp()
	c, err := r.newClient()
	if err != nil {
		return 0, err
	}
	l, err := c.NewReadLock(r.newKey())
	if err != nil {
		return 0, err
	}
	var group errgroup.Group
	holds, before := make([]context.Context, n), r.tap.Writes()
	for i := range holds {
		group.Go(func() (err error) {
			holds[i], err = l.TryAcquire(ctx)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return 0, err
	}
	writes = r.tap.Writes() - before
	for _, held := range holds {
		err = errors.Join(err, l.Release(held))
	}
	return writes, err
}

// withData times the renewal of one of 64 shares, without data and with the most that each may have.
func withData(ctx context.Context, r *rig) error {
	defer r.hangUp()
	c, err := r.newClient()
	if err != nil {
		return err
	}
	for _, size := range []int{0, 1000} {
		key := r.newKey()
		var renewals []result
		for i := range 2 * 64 {
			requests, start := r.tap.Count(), time.Now()
			_, err := c.Claim(ctx, key, fmt.Sprint("node-", i%64), leaselock.WithLimit(64),
				leaselock.WithTTL(time.Hour),
				leaselock.WithData(map[string]string{"k": strings.Repeat("x", size)}))
			if err != nil {
				return err
			}
			renewals = append(renewals, result{took: time.Since(start), requests: r.tap.Count() - requests})
		}
		row(fmt.Sprint(size, " bytes each"), median(renewals[64:]).describe(1))
	}
	return nil
}
