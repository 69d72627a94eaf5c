package sim_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/utils/ptr"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/memstore"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// These are the other users of a cluster.

// meanwhile has do called now and then, until the faults stop.
func (w *world) meanwhile(stream uint64, pause time.Duration, do func(d *dice, key string)) {
	d := newDice(w.seed, stream)
	w.actors.Go(func() {
		for time.Sleep(d.upTo(pause)); !w.calm(); time.Sleep(d.upTo(pause)) {
			do(d, w.keys[d.below(len(w.keys))])
		}
	})
}

func (w *world) edit(key, manager string, change func(*coordinationv1.Lease) error) bool {
	_, err := w.store.Edit(leaseKey(key), memstore.Options{Manager: manager}, change)
	return err == nil
}

var errNotNow = errors.New("not now")

// gitOps forces a short duration on a Lease of ours.
func (w *world) gitOps(_ *dice, key string) {
	w.edit(key, "gitops", func(l *coordinationv1.Lease) error {
		if ptr.Deref(l.Spec.HolderIdentity, terraform) == terraform {
			return errNotNow
		}
		l.Spec.LeaseDurationSeconds = ptr.To[int32](1)
		return nil
	})
}

const terraform = "terraform"

// stateLock takes a free Lease by writing only its holder, and never renews it.
func (w *world) stateLock(d *dice, key string) {
	if !w.edit(key, terraform, func(l *coordinationv1.Lease) error {
		if l.Spec.HolderIdentity != nil || l.DeletionTimestamp != nil {
			return errNotNow
		}
		l.Spec.HolderIdentity = ptr.To(terraform)
		return nil
	}) {
		return
	}
	var over atomic.Bool
	w.begin(terraform, key, grant{}, func() bool { return !over.Load() })
	time.Sleep(w.whileFaulty(d.upTo(2 * maxTTL)))
	over.Store(true)
	w.edit(key, terraform, func(l *coordinationv1.Lease) error {
		if ptr.Deref(l.Spec.HolderIdentity, "") != terraform {
			return errNotNow
		}
		l.Spec.HolderIdentity = nil
		return nil
	})
}

// finalize keeps a Lease from vanishing for a while, should anyone delete it.
func (w *world) finalize(d *dice, key string) {
	w.edit(key, "backup", func(l *coordinationv1.Lease) error {
		l.Finalizers = []string{"example.com/backup"}
		return nil
	})
	time.Sleep(w.whileFaulty(d.upTo(maxDelay)))
	w.edit(key, "backup", func(l *coordinationv1.Lease) error {
		l.Finalizers = nil
		return nil
	})
}

// admit sees each write just before it is stored, under the store's mutex. It checks the rule of hand-over,
// and for part of some schedules it is a mutating webhook.
func (w *world) admit(lease *coordinationv1.Lease, opts memstore.Options) {
	before, holder := w.stored[lease.Name], ptr.Deref(lease.Spec.HolderIdentity, "")
	if opts.DryRun {
		return
	}
	w.stored[lease.Name] = lease
	if before == nil || before.UID != lease.UID || holder == "" || opts.Manager != "leaselock" {
		return
	}
	sameHolder := holder == ptr.Deref(before.Spec.HolderIdentity, "")
	// Format 1 leaves the label behind, and writes no terms.
	if lease.Labels["leaselock/turn"] != "" && !sameHolder &&
		lease.Annotations["leaselock/terms"] != before.Annotations["leaselock/terms"] {
		if before.Spec.HolderIdentity != nil {
			w.totals.handOvers.Add(1)
		}
		if !slices.ContainsFunc(slices.Collect(maps.Values(before.Annotations)),
			func(text string) bool { return strings.Contains(text, " "+holder+" ") }) {
			w.violate("the Lease was handed to a waiter that had left the queue")
		}
	}
	switch age := time.Since(w.start); {
	case !w.hazards.webhook || w.calm() || age < faultyTime/5 || strings.HasPrefix(lease.Name, "n-"):
	case w.seed%2 == 0 && sameHolder:
		lease.Spec.RenewTime = before.Spec.RenewTime
	case w.seed%2 == 1 && age < faultyTime/2:
		lease.Spec.LeaseDurationSeconds = ptr.To[int32](1)
	}
}

// operate is someone on call, who prunes, and releases by force where that should be harmless: a hold that
// has ended since it was seen, one whose process is gone, or the lock on a name. Two holds
// with no times, within one second, cannot be told apart, so it leaves stateLock's alone.
func (w *world) operate(ctx context.Context, p *process) func(*dice, string) {
	direct := w.connect(w.config(&network{world: w}, testenv.Clocks{}, false), false, leaselock.WithIdentity("direct"))
	return func(d *dice, key string) {
		began := w.tick()
		if d.oneIn(2) {
			_, err := p.client.Prune(ctx, namespace, nil, 0)
			w.record(began, step{actor: "operator", key: "prune", kind: remark, text: fmt.Sprint(err)})
			return
		}
		name := w.hazards.names && d.oneIn(2)
		if name {
			key = nameFormat.LeaseName([]string{"a", "b"}[d.below(2)])
		}
		seen, seenErr := direct.Inspect(ctx, leaseKey(key))
		time.Sleep(d.upTo(time.Second))
		now, nowErr := direct.Inspect(ctx, leaseKey(key))
		if len(seen.Shares) > 0 {
			seen = seen.Shares[d.below(len(seen.Shares))]
		}
		stands := slices.ContainsFunc(append(now.Shares, now), func(s leaselock.Status) bool {
			return s.Holder == seen.Holder
		})
		if _, gone := w.gone.Load(seen.Holder); seenErr == nil && nowErr == nil && seen.Holder != terraform &&
			(name || gone || !stands) {
			w.record(began, step{
				actor: "operator", key: key, kind: remark,
				text: fmt.Sprint("force ", seen.Holder, ": ", p.client.ForceRelease(ctx, seen)),
			})
		}
	}
}
