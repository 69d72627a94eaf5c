package sim_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/chance"
)

type askKind int

const (
	askLock askKind = iota
	askAll
	askClaim         // which the reconcile ends again
	askStandingClaim // which lasts until the request has finished
)

// An ask is one section of a Reconcile.
type ask struct {
	kind   askKind
	keys   []string // one, but for All
	limit  int
	nested bool // the rest of the program runs inside it
}

// A program is a Reconcile.
type program []ask

// newProgram makes up to four asks. It leaves out what can never finish, such as a key inside itself. A standing
// Claim comes first, on a key that has room for all.
func newProgram(d *dice, keys []string, limits []int) program {
	var p program
	free := slices.Clone(keys)
	for n := 1 + d.below(4); len(p) < n && len(free) > 0; {
		i := d.below(len(free))
		a := ask{
			kind: askKind(d.below(4)), keys: []string{free[i]}, limit: limits[d.below(len(limits))], nested: d.oneIn(3),
		}
		switch {
		case a.kind == askAll && len(free) > 1:
			a.keys = append(a.keys, free[(i+1)%len(free)])
		case a.kind == askAll, a.kind == askStandingClaim && len(p) > 0:
			a.kind = askLock
		case a.kind == askStandingClaim:
			a.keys, a.nested = []string{"standing"}, true
		}
		if a.nested {
			free = slices.DeleteFunc(free, func(key string) bool { return slices.Contains(a.keys, key) })
		}
		p = append(p, a)
	}
	// A Claim is stored with its own limit, so it cannot keep others out for a stricter ask that follows.
	for i := range p {
		for _, later := range p[i+1:] {
			if p[i].kind == askClaim && slices.Contains(later.keys, p[i].keys[0]) {
				p[i].limit = min(p[i].limit, later.limit)
			}
		}
	}
	return p
}

var errBoom = errors.New("boom")

// A job is one request, and what has become of it.
type job struct {
	*replica
	name string
	dice *dice

	mu       sync.Mutex
	program  program
	failures int  // that it has yet to make inside its last section; negative for ever
	panics   bool // in place of returning an error
	deleted  bool
	finished bool
	failed   int
	renewAt  time.Time // when its standing Claim is due; zero if it has none

	// Reconciles since the faults stopped: those that a renewal called for, and the rest.
	calmRenewals, calmRuns int
}

func (j *job) reconcile(ctx context.Context) error {
	j.mu.Lock()
	p, over := j.program, j.deleted || j.finished
	forRenewal := !j.renewAt.IsZero() && !time.Now().Before(j.renewAt)
	j.renewAt = time.Time{}
	switch {
	case !j.calm() || over:
	case forRenewal:
		j.calmRenewals++
	default:
		j.calmRuns++
	}
	j.mu.Unlock()
	ctx = chance.With(ctx, j.dice.uint64)
	if !over {
		if err := j.run(ctx, p); err != nil {
			return err
		}
		j.mu.Lock()
		j.finished = true
		j.mu.Unlock()
	}
	if err := j.client.Unclaim(ctx, leaseKey("standing"), j.name); !errors.Is(err, leaselock.ErrHeld) {
		return err
	}
	return nil
}

func (j *job) run(ctx context.Context, p program) error {
	if len(p) == 0 {
		return nil
	}
	err := j.section(ctx, p[0], func(ctx context.Context) error {
		time.Sleep(j.dice.upTo(10 * time.Millisecond))
		if len(p) == 1 {
			return j.outcome()
		}
		if p[0].nested {
			return j.run(ctx, p[1:])
		}
		return nil
	})
	if err != nil || p[0].nested {
		return err
	}
	return j.run(ctx, p[1:])
}

func (j *job) outcome() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.failures == 0 {
		return nil
	}
	j.failures--
	j.failed++
	j.record(j.tick(), step{actor: j.name, kind: remark, text: "fails"})
	if j.panics {
		panic(errBoom)
	}
	return errBoom
}

func (j *job) section(ctx context.Context, a ask, body func(context.Context) error) error {
	if a.kind == askClaim || a.kind == askStandingClaim {
		return j.claimSection(ctx, a, body)
	}
	var locks []*leaselock.Lock
	for _, key := range a.keys {
		locks = append(locks, j.lockFor(key, a.limit))
	}
	return leaselock.TryDo(ctx, leaselock.All(locks...), func(ctx context.Context) error {
		for i, key := range a.keys {
			g := grant{limit: a.limit}
			g.slot, _ = locks[i].Slot(ctx)
			defer j.inside(key, g, func() bool { return ctx.Err() == nil })()
		}
		return body(ctx)
	})
}

func (j *job) claimSection(ctx context.Context, a ask, body func(context.Context) error) error {
	key, opts := leaseKey(a.keys[0]), []leaselock.Option{leaselock.WithTTL(maxTTL)}
	if a.kind == askStandingClaim {
		opts = append(opts, leaselock.WithLimit(64))
	} else if a.limit > 0 {
		opts = append(opts, leaselock.WithLimit(a.limit))
	}
	status, err := j.client.Claim(ctx, key, j.name, opts...)
	if err != nil {
		return err
	}
	if a.kind == askClaim {
		defer func() { _ = j.client.Unclaim(ctx, key, j.name) }() // If this fails, the Claim expires.
	} else {
		j.mu.Lock()
		j.renewAt = time.Now().Add(status.RenewAfter)
		j.mu.Unlock()
	}
	g := grant{limit: status.Limit, slot: status.Slot}
	defer j.inside(key.Name, g, func() bool { return time.Now().Before(status.Expires) })()
	return body(ctx)
}
