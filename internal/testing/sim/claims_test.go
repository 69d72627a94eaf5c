package sim_test

import (
	"fmt"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/record"
)

// claim counts on its Claim for as long as Status.Expires allows.
func (a *actor) claim(key string) {
	opts, began := []leaselock.Option{leaselock.WithTTL(a.ttl)}, a.tick()
	if limit := a.pick(key).limit; limit > 0 {
		opts = append(opts, leaselock.WithLimit(limit))
	}
	status, err := a.client.Claim(a.ctx, leaseKey(key), a.name, opts...)
	if err != nil || !time.Now().Before(status.Expires) {
		a.note(began, key, err)
		return
	}
	for extensions := a.dice.below(3); err == nil && time.Now().Before(status.Expires); extensions-- {
		a.totals.claims.Add(1)
		var over atomic.Bool
		expires, g := status.Expires, grant{limit: status.Limit, slot: status.Slot}
		id := a.begin(a.name, key, g, func() bool { return !over.Load() && time.Now().Before(expires) })
		a.record(began, step{actor: a.name, key: key, kind: claimed, hold: id, grant: g})
		time.Sleep(min(a.workTime(), time.Until(expires)-time.Microsecond))
		over.Store(true)
		a.record(a.tick(), step{actor: a.name, key: key, kind: ended, hold: id})
		began = a.tick()
		if extensions == 0 {
			break
		}
		status, err = a.client.Extend(a.ctx, leaseKey(key), a.name, opts...)
	}
	if !a.dice.oneIn(8) { // Else it is left to expire.
		a.unclaim(key)
	}
}

func (a *actor) unclaim(key string) {
	began := a.tick()
	before, absent := a.store.Get(leaseKey(key), 0)
	err := a.client.Unclaim(a.ctx, leaseKey(key), a.name, sometimes(a.dice, leaselock.WithDeleteOnRelease())...)
	a.note(began, key, err)
	after, gone := a.store.Get(leaseKey(key), 0)
	if err == nil && absent == nil && gone == nil && !a.hazards.staleReads &&
		ptr.Deref(after.Spec.HolderIdentity, "") == a.name && after.Spec.AcquireTime.Equal(before.Spec.AcquireTime) {
		a.violate(a.name + "'s Unclaim succeeded, and its Claim stands")
	}
}

var (
	nameFormat = record.NameFormat{EntityType: "app"}
	// renamer owns one of the names "a" and "b" from the start, and renames it back and forth.
	renamer = types.NamespacedName{Name: "renamer"}
)

// useNames renames, or owns a name for a while as if it were a lock.
func (a *actor) useNames() {
	began, self := a.tick(), types.NamespacedName{Name: a.name}
	a.totals.names.Add(1)
	if choice := a.dice.below(5); choice < 4 {
		from, to := []string{"a", "b"}[choice%2], []string{"b", "a"}[choice%2]
		a.note(began, "rename "+from, a.names.Rename(a.ctx, namespace, from, to, renamer))
		return
	}
	err := a.names.Register(a.ctx, namespace, "c", self)
	a.note(began, "register", err)
	if err == nil {
		var over atomic.Bool
		a.begin(a.name, "the name c", grant{}, func() bool { return !over.Load() })
		time.Sleep(a.workTime())
		over.Store(true)
	}
	a.note(began, "deregister", a.names.Deregister(a.ctx, namespace, "c", self))
}

func (w *world) checkRenamerHasAName() {
	_, a := w.store.Get(leaseKey(nameFormat.LeaseName("a")), 0)
	_, b := w.store.Get(leaseKey(nameFormat.LeaseName("b")), 0)
	if a != nil && b != nil {
		w.violate(fmt.Sprint(renamer.Name, " has lost both its names"))
	}
}
