package leaselock_test

import (
	"context"
	"net/http"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

func (e *env) resourceLock(identity string) *resourcelock.LeaseLock {
	return &resourcelock.LeaseLock{
		LeaseMeta:  metav1.ObjectMeta{Namespace: e.key.Namespace, Name: e.key.Name},
		Client:     e.plane.Clientset().CoordinationV1(),
		LockConfig: resourcelock.ResourceLockConfig{Identity: identity},
	}
}

func TestSharingALeaseWithLeaderElection(t *testing.T) {
	e := onServer(t)
	a := e.peer("a", leaselock.WithTTL(3*time.Second))
	l := a.lock()
	held := e.acquire(e.Context(), l)

	leading := make(chan struct{})
	ctx, resign := context.WithCancel(e.Context())
	go leaderelection.RunOrDie(ctx, leaderelection.LeaderElectionConfig{
		Lock: e.resourceLock("leader"), ReleaseOnCancel: true,
		LeaseDuration: 3 * time.Second, RenewDeadline: 2 * time.Second, RetryPeriod: 200 * time.Millisecond,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(context.Context) { close(leading) },
			OnStoppedLeading: func() {},
		},
	})
	select {
	case <-leading:
		t.Fatal("leaderelection took a Lease that we hold")
	case <-time.After(4 * time.Second):
	}
	must(t, l.Release(held))
	e.await(leading, "leaderelection to lead")

	b := e.peer("b")
	_, err := b.lock().Acquire(e.within(4 * time.Second))
	wantHeld(t, err, "leader")
	equal(t, "writes during their hold", b.tap.Writes(), 0)
	next := e.start(e.Context(), l)
	resign()
	e.granted(next)
}

// webmeshLock has the options that make a Lock behave as webmesh-cni's own.
func (p *peer) webmeshLock() *leaselock.Lock {
	return p.lock(leaselock.WithSharedCount(), leaselock.WithoutKeepAlive(),
		leaselock.WithTTL(10*time.Second), leaselock.WithAcquireTimeout(5*time.Second))
}

func TestSharingALeaseWithWebmesh(t *testing.T) {
	e := onServer(t)
	ctx, old, l := e.Context(), e.resourceLock("node"), e.peer("node").webmeshLock()

	// It creates the Lease with no times, under the same node name as ours.
	must(t, old.Create(ctx, resourcelock.LeaderElectionRecord{HolderIdentity: "node", LeaseDurationSeconds: 10}))
	e.busy(l, "node")
	ours := e.start(ctx, l)
	e.waiting(ours)
	// Its release is one Update from the version that it remembers, so any write of ours would fail it.
	must(t, old.Update(ctx, resourcelock.LeaderElectionRecord{LeaseDurationSeconds: 10}))
	e.granted(ours)

	seen, _, err := old.Get(ctx)
	must(t, err)
	live := time.Now().Before(seen.RenewTime.Add(time.Duration(seen.LeaseDurationSeconds) * time.Second))
	if !live || seen.HolderIdentity == "" || seen.HolderIdentity == "node" {
		t.Fatalf("webmesh sees the holder %q, live: %v; want another's live hold", seen.HolderIdentity, live)
	}
	must(t, l.Release(ctx))

	// It takes the Lease, and our annotations stay on it.
	_, _, err = old.Get(ctx)
	must(t, err)
	now := metav1.Now()
	must(t, old.Update(ctx, resourcelock.LeaderElectionRecord{
		HolderIdentity: "node", LeaseDurationSeconds: 10, AcquireTime: now, RenewTime: now,
	}))
	e.untouched(func() {
		_, err = l.Acquire(e.within(time.Second))
		wantHeld(t, err, "node")
	})
	must(t, old.Update(ctx, resourcelock.LeaderElectionRecord{LeaseDurationSeconds: 10}))
}

func TestWebmeshBehaviourWithoutItsFaults(t *testing.T) {
	e := onServer(t)
	a := e.peer("node")
	ctx, l := e.Context(), a.webmeshLock()
	held := e.acquire(ctx, l)
	equal(t, "a new Lease has times", e.lease().Spec.RenewTime != nil, true)

	a.tap.Set(unreachable)
	equal(t, "Renew failed", l.Renew(ctx) != nil, true)
	a.tap.Set(nil)
	e.acquire(ctx, l)
	equal(t, "depth after a failed renewal and a nested Acquire", leaselock.Depth(held), 2)

	e.steal("other-node")
	e.untouched(func() {
		_, err := l.Acquire(ctx)
		wantErr(t, err, leaselock.ErrLost)
		wantErr(t, l.Release(ctx), leaselock.ErrLost)
		wantErr(t, l.Release(ctx), leaselock.ErrLost)
	})
}

func TestAWriteInFlightCannotLandOnAForeignHold(t *testing.T) {
	e := onServer(t)
	l := e.peer("a").lock()
	e.contend(&section{}, 1, l)
	b := e.peer("b")
	stolen := make(chan *coordinationv1.Lease, 1)
	b.tap.Once("patch", func(c testenv.Call) (*http.Response, error) {
		e.steal("other")
		stolen <- e.lease()
		return c.Send()
	})
	e.busy(b.lock(), "other")
	equal(t, "resourceVersion", e.lease().ResourceVersion, (<-stolen).ResourceVersion)
}
