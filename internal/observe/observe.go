// Package observe is the one place where what happens to a lock becomes logs, metrics and Events. Those run
// the caller's code, so no method here may be called under a mutex.
package observe

import (
	"context"
	"fmt"
	"time"

	"github.com/go-logr/logr"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/record"
)

const (
	maxQuoted = 450
	// maxLogPause is the longest time between two log lines about one wait.
	maxLogPause = 10 * time.Minute
	// firstUnreachablePause is the time from the first log line about a server out of reach to the second.
	firstUnreachablePause = 10 * time.Second
)

// An EventRecorder is that of client-go's tools/events.
type EventRecorder interface {
	Eventf(regarding, related runtime.Object, eventType, reason, action, note string, args ...any)
}

// An Observer reports on one Lease.
type Observer struct {
	Key     types.NamespacedName
	Logger  logr.Logger   // for a context that has none
	Metrics *Metrics      // may be nil
	Events  EventRecorder // may be nil
}

func (o Observer) log(ctx context.Context) logr.Logger {
	logger, err := logr.FromContext(ctx)
	if err != nil {
		logger = o.Logger
	}
	return logger.WithValues("lease", o.Key.String())
}

func (o Observer) event(lease record.Record, reason, action, note string) {
	if o.Events == nil {
		return
	}
	o.Events.Eventf(&corev1.ObjectReference{
		APIVersion: coordinationv1.SchemeGroupVersion.String(), Kind: "Lease",
		Namespace: o.Key.Namespace, Name: o.Key.Name, UID: lease.UID,
		ResourceVersion: lease.ResourceVersion, // Without it the recorder would fold two holds' Events into one.
	}, nil, corev1.EventTypeWarning, reason, action, "%s", note)
}

// quote returns the start of a name, quoted. Two of them fit in the 1 KiB of an Event's note, however they are escaped.
func quote(name string) string {
	for runes := 100; ; runes /= 2 {
		if quoted := fmt.Sprintf("%.*q", runes, name); len(quoted) <= maxQuoted {
			return quoted
		}
	}
}

// Asked counts a call that asked for a Lock or a Claim.
func (o Observer) Asked(kind record.Kind, outcome Outcome) { o.Metrics.asked(kind, outcome) }

// Waiting counts a goroutine or a request as waiting until done is called.
func (o Observer) Waiting() (done func()) { return o.Metrics.waiting() }

// Granted reports a new hold of a Lock, and returns the function that reports its last Release.
func (o Observer) Granted(ctx context.Context, token int64) (released func()) {
	done := o.Metrics.holding()
	o.log(ctx).V(1).Info("Acquired", "token", token)
	return done
}

// Released reports that a Lock's hold is off the Lease, or could not be taken off.
func (o Observer) Released(ctx context.Context, token int64) {
	o.log(ctx).V(1).Info("Released", "token", token)
}

// RenewalFailed reports one failed request of a renewal.
func (o Observer) RenewalFailed(ctx context.Context, err error) {
	o.Metrics.renewalFailed()
	o.log(ctx).V(1).Info("Renewal failed", "error", err.Error())
}

// Lost reports that the hold which began with grant has ended before its release.
func (o Observer) Lost(ctx context.Context, grant record.Record, holder string, reason Loss, err error) {
	o.Metrics.lost(reason)
	o.event(grant, "LockLost", "Renew",
		fmt.Sprintf("%s lost its hold (%s), so its work may be half done", quote(holder), reason))
	o.log(ctx).Error(err, "Lost a lock", "token", grant.Token())
}

// TookOver reports the dead holds that holder's grant has ended.
func (o Observer) TookOver(ctx context.Context, grant record.Record, holder string, dead []record.Holding) {
	if len(dead) == 0 {
		return
	}
	note := fmt.Sprintf("%s took over from %s, which never released", quote(holder), quote(dead[0].Name()))
	if len(dead) > 1 {
		note += fmt.Sprintf(", and from %d more", len(dead)-1)
	}
	o.event(grant, "TakenOver", "Acquire", note)
	o.log(ctx).V(1).Info("Took over from a dead holder", "holder", dead[0].Name())
}

// Forced reports that ForceRelease has ended a hold.
func (o Observer) Forced(lease record.Record, by string, ended record.Holding) {
	o.event(lease, "ForceReleased", "Release",
		fmt.Sprintf("%s ended the hold of %s by force", quote(by), quote(ended.Name())))
}

// ReleaseWithoutHold reports a bug in the caller, whose deferred call would drop the error.
func (o Observer) ReleaseWithoutHold(ctx context.Context, err error) {
	o.log(ctx).Error(err, "Release without a hold")
}

// KeptTooLong reports that a reconcile which takes several locks one by one has had to give this one back.
func (o Observer) KeptTooLong(ctx context.Context, request string) {
	o.log(ctx).Info("Gave a lock back while waiting for another; use All to take them together", "request", request)
}

// Evicted reports that a Claim has ended a hold whose holder is gone, and left the Lease to the first in line.
func (o Observer) Evicted(lease record.Record, by string, ended record.Holding) {
	note := fmt.Sprintf("%s ended the hold of %s, which is gone", quote(by), quote(ended.Name()))
	o.event(lease, "TakenOver", "Release", note)
}

// SpareName reports a name that a Rename may have left registered.
func (o Observer) SpareName(ctx context.Context, name string, err error) {
	o.log(ctx).Error(err, "The old name may still be registered", "name", name)
}

// Unreachable returns the function that one waiter tells of each failure to reach the server. It logs at a
// falling rate.
func (o Observer) Unreachable(ctx context.Context) func(error) {
	var next time.Time
	pause := firstUnreachablePause
	return func(err error) {
		if time.Now().Before(next) {
			return
		}
		next, pause = time.Now().Add(pause), min(2*pause, maxLogPause)
		o.log(ctx).Error(err, "Cannot reach the API server; still waiting for a lock")
	}
}

// A Wait is what a waiter knows of why it waits.
type Wait struct {
	record.Blocker
	SameClient bool     // the blocker is a hold of the waiter's own Client
	Holding    []string // the keys that the waiter holds itself
}

// LongWait logs a wait once it has outlasted ttl, and then at a falling rate, until stop is called.
func (o Observer) LongWait(ctx context.Context, ttl time.Duration, describe func() Wait) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	began := time.Now()
	timer := time.AfterFunc(ttl+time.Second, func() { // A second more, so that outwaiting a dead holder is not long.
		for pause := 2 * ttl; ctx.Err() == nil; pause = min(2*pause, max(maxLogPause, ttl)) {
			w, age := describe(), "unknown"
			if !w.Acquired.IsZero() {
				age = time.Since(w.Acquired).Round(time.Second).String()
			}
			o.log(ctx).Info("Still waiting for a lock", "waited", time.Since(began).Round(time.Second).String(),
				"holder", w.Name, "reason", w.Reason, "heldFor", age, "sameClient", w.SameClient,
				"waiterHolds", w.Holding)
			select {
			case <-ctx.Done():
			case <-time.After(pause):
			}
		}
	})
	return func() {
		timer.Stop()
		cancel()
	}
}
