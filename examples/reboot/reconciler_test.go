package main

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	controllerfake "sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/leaselocktest"
)

// A fixture is a cluster in memory. Each reconcile is that of a replica which has just started.
type fixture struct {
	*testing.T
	cluster *leaselocktest.Cluster
	nodes   client.Client
}

func newFixture(t *testing.T, names ...string) fixture {
	nodes := controllerfake.NewClientBuilder()
	for _, name := range names {
		nodes.WithObjects(newNode(name))
	}
	return fixture{T: t, cluster: leaselocktest.New(t), nodes: nodes.Build()}
}

func (f fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f fixture) reconciler() reconciler {
	return reconciler{Client: f.nodes, live: f.nodes, locks: f.cluster.Client()}
}

func (f fixture) node(name string) *corev1.Node {
	f.Helper()
	node := &corev1.Node{}
	f.must(f.nodes.Get(f.Context(), types.NamespacedName{Name: name}, node))
	return node
}

// expect reconciles a node until it has settled, and checks how it is described.
func (f fixture) expect(name, want string) {
	f.Helper()
	for range 2 {
		_, err := f.reconciler().Reconcile(f.Context(), reconcile.Request{
			NamespacedName: types.NamespacedName{Name: name},
		})
		if !errors.Is(err, leaselock.ErrHeld) {
			f.must(err)
		}
	}
	if got := describe(f.node(name)); !strings.HasPrefix(got+".", want) {
		f.Fatalf("%s: got %q, want %q", name, got, want)
	}
}

const inProgress = "it has its slots, cordoned."

func TestOneNodeInEachZoneAndThreeInTheCluster(t *testing.T) {
	f := newFixture(t, "a1", "a2", "b1", "c1", "d1")
	f.expect("a1", inProgress)
	f.expect("a2", "waiting for a1.")
	f.expect("b1", inProgress)
	f.expect("c1", inProgress)
	f.expect("d1", "waiting for a1.")
	f.must(markRebooted(t.Context(), f.nodes, "b1"))
	f.expect("b1", "done.")
	f.expect("d1", inProgress)
}

func TestANodeThatWasCordonedStaysSo(t *testing.T) {
	f := newFixture(t, "a1")
	node := f.node("a1")
	node.Spec.Unschedulable = true
	f.must(f.nodes.Update(t.Context(), node))
	f.expect("a1", inProgress)
	f.must(markRebooted(t.Context(), f.nodes, "a1"))
	f.expect("a1", "done, cordoned.")
}

func TestAForcedReleaseIsNoticed(t *testing.T) {
	f := newFixture(t, "a1")
	f.expect("a1", inProgress)
	f.cluster.Lose(slotsOf(f.node("a1"))[1].key)
	f.expect("a1", "a slot was released by force")
}

func TestADeletedNodesSlotsGoToTheFirstInLine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, waits := newFixture(t, "a1", "a2", "a3"), leaselock.NewWaitlist()
		f.expect("a1", inProgress)
		c, err := controller.NewUnmanaged("reboot", controller.Options{
			Reconciler: waits.Wrap(f.reconciler()), Logger: logr.Discard(), SkipNameValidation: ptr.To(true),
		})
		f.must(err)
		f.must(c.Watch(waits))
		f.must(c.Watch(source.Func(func(
			_ context.Context, q workqueue.TypedRateLimitingInterface[reconcile.Request],
		) error {
			q.Add(reconcile.Request{NamespacedName: types.NamespacedName{Name: "a2"}})
			q.AddAfter(reconcile.Request{NamespacedName: types.NamespacedName{Name: "a3"}}, 5*time.Second)
			return nil
		})))
		ctx, stop := context.WithCancel(t.Context())
		go func() { _ = c.Start(ctx) }()
		time.Sleep(11 * time.Second) // a3 is the next to be reconciled, and so the one to notice.

		f.must(f.nodes.Delete(ctx, newNode("a1")))
		time.Sleep(10 * time.Second)
		if a2, a3 := f.node("a2").Annotations[stateKey], f.node("a3").Annotations[stateKey]; a2 != rebooting ||
			a3 != wanted {
			t.Errorf("a2 is %s and a3 is %s", a2, a3)
		}
		stop()
		time.Sleep(time.Minute)
	})
}
