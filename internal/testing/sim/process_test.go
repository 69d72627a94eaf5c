package sim_test

import (
	"context"
	"fmt"
	"sync"
	"time"

	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/testing/release"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// limited is a Lock with its limit, which is zero if it is exclusive.
type limited struct {
	leaselock.Locker
	limit int
}

// process is a Client, of this version or of a release, whose goroutines share its Locks.
type process struct {
	*world
	net *network
	api *release.Client // the errors and functions of its version
	ttl time.Duration

	client               *leaselock.Client // nil in a release
	names                *leaselock.Registry
	locks                map[string][]limited
	sharedCount, batched map[string]*leaselock.Lock

	stop func()
}

func (w *world) must(err error) {
	if err != nil {
		w.t.Fatal(err)
	}
}

func sometimes(d *dice, opts ...leaselock.Option) (chosen []leaselock.Option) {
	for _, opt := range opts {
		if d.oneIn(3) {
			chosen = append(chosen, opt)
		}
	}
	return chosen
}

func (w *world) config(n *network, ahead testenv.Clocks, faulty bool) *rest.Config {
	tap := &testenv.Tap{}
	w.taps = append(w.taps, tap)
	if faulty {
		tap.Set(n.carry)
	}
	return tap.Wrap(testenv.Port{Store: &w.store, Ahead: ahead, Relay: n.relay}.Config())
}

func (w *world) connect(cfg *rest.Config, byClientset bool, opts ...leaselock.Option) *leaselock.Client {
	connect := leaselock.NewForConfig
	if byClientset {
		connect = func(cfg *rest.Config, opts ...leaselock.Option) (*leaselock.Client, error) {
			return leaselock.NewForClientset(coordinationv1client.NewForConfigOrDie(cfg), opts...)
		}
	}
	c, err := connect(cfg, append(opts, leaselock.WithMaxClockSkew(maxSkew))...)
	w.must(err)
	return c
}

// wrongClocks gives a process its clocks. Only one sort of clock is wrong in a schedule.
func (w *world) wrongClocks(d *dice) testenv.Clocks {
	off := []time.Duration{0, time.Hour, -time.Hour, time.Minute}[d.below(4)]
	switch w.hazards.wrongClock {
	case nodeClocks:
		return testenv.Clocks{Node: off}
	case proxyClocks:
		return testenv.Clocks{Proxy: off}
	case serverClock:
		return testenv.Clocks{Server: -time.Minute * time.Duration(d.below(2))}
	}
	return testenv.Clocks{}
}

var presentAPI = &release.Client{
	ErrLost: leaselock.ErrLost, ErrNotHeld: leaselock.ErrNotHeld, Token: leaselock.Token, Depth: leaselock.Depth,
}

func (w *world) newProcess(id uint64, identity string) *process {
	d := newDice(w.seed, 10*id)
	p := &process{
		world: w, api: presentAPI, ttl: maxTTL - time.Duration(d.below(3))*time.Second,
		net: &network{
			world: w, id: id, polls: d.oneIn(5), latency: time.Duration(d.below(3)) * 10 * time.Millisecond,
			onJoin: func() {},
		},
		locks: map[string][]limited{}, sharedCount: map[string]*leaselock.Lock{}, batched: map[string]*leaselock.Lock{},
	}
	cfg := w.config(p.net, w.wrongClocks(d), true)
	if w.hazards.released && id != operatorID && d.oneIn(2) {
		var err error
		p.api, err = release.Released[release.Formats[d.below(len(release.Formats))]](cfg, release.Options{
			Identity: identity, TTL: p.ttl, Skew: maxSkew,
		})
		w.must(err)
		for _, key := range w.keys {
			for _, limit := range w.limits {
				l, err := p.api.NewLock(leaseKey(key))
				if p.api.NewSemaphore == nil {
					limit = 0
				} else if limit > 0 {
					l, err = p.api.NewSemaphore(leaseKey(key), limit)
				}
				w.must(err)
				p.locks[key] = append(p.locks[key], limited{l, limit})
			}
		}
		return p
	}

	p.client = w.connect(cfg, d.oneIn(3), leaselock.WithIdentity(identity), leaselock.WithTTL(p.ttl))
	var err error
	p.names, err = p.client.NewRegistry(nameFormat.EntityType)
	w.must(err)
	for _, key := range w.keys {
		opts := sometimes(d, leaselock.WithDeleteOnRelease(), leaselock.WithoutKeepAlive(),
			leaselock.WithRenewBelow(p.ttl/2))
		for _, limit := range w.limits {
			l, err := p.client.NewLock(leaseKey(key), opts...)
			if limit > 0 {
				l, err = p.client.NewSemaphore(leaseKey(key), limit, opts...)
			}
			w.must(err)
			p.locks[key] = append(p.locks[key], limited{l, limit})
		}
		if d.oneIn(2) {
			p.batched[key], err = p.client.NewLock(leaseKey(key), leaselock.WithBatching(p.ttl/3))
			w.must(err)
		}
		if d.oneIn(2) {
			p.sharedCount[key], err = p.client.NewLock(leaseKey(key), append(opts, leaselock.WithSharedCount())...)
			w.must(err)
		}
	}
	return p
}

// spawn starts a process with two goroutines.
func (w *world) spawn(ctx context.Context, id uint64) *process {
	d, identity := newDice(w.seed, 10*id+9), fmt.Sprint("p", id)
	if d.oneIn(2) {
		identity = "host"
	}
	p := w.newProcess(id, identity)
	ctx, p.stop = context.WithCancel(ctx)
	// A waiter that has just joined may be handed the Lease at any moment, so that is a good time to strike.
	p.net.onJoin = func() {
		if w.calm() || !d.oneIn(w.luck) {
			return
		}
		away := w.whileFaulty(maxTTL/2 + d.upTo(maxTTL))
		if d.oneIn(2) {
			p.net.freeze(away)
		} else {
			p.net.cutOff(away)
		}
	}
	var running sync.WaitGroup
	for i := range uint64(2) {
		a := &actor{process: p, name: fmt.Sprintf("p%d.%d", id, i), dice: newDice(w.seed, 10*id+1+i)}
		a.ctx = chance.With(ctx, newDice(w.seed, 10*id+5+i).uint64)
		running.Go(a.act)
	}
	w.actors.Go(func() {
		running.Wait()
		if identity != "host" {
			w.gone.Store(identity, true)
		}
	})
	return p
}

// crash ends the process. Nothing that it sends arrives, so it releases nothing and leaves no queue.
func (p *process) crash() {
	p.totals.crashes.Add(1)
	p.net.cutOff(time.Hour)
	p.stop()
}
