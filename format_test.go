package leaselock_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"
	controllerfake "sigs.k8s.io/controller-runtime/pkg/client/fake"

	"github.com/leaselock/leaselock"
)

// The files in testdata are what released versions have stored. Never change them: a new format gets a folder
// of its own, and these must still be read. A folder has only the records that its format changed.

func golden(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile("testdata/" + name)
	must(t, err)
	return strings.TrimSpace(string(data))
}

var nonces, slotNumbers = regexp.MustCompile(`([_:]g?)[0-9a-f]{16}([" \\])`), regexp.MustCompile(`queue-\d\d`)

// stores compares the stored Lease with a golden file, but for what is random.
func (e *env) stores(name string) {
	e.Helper()
	data, err := json.MarshalIndent(e.lease(), "", "  ")
	must(e.T, err)
	got := slotNumbers.ReplaceAllString(nonces.ReplaceAllString(string(data), `${1}0123456789abcdef${2}`), "queue-07")
	want := &coordinationv1.Lease{}
	must(e.T, json.Unmarshal([]byte(golden(e.T, name+".json")), want))
	data, err = json.MarshalIndent(want, "", "  ")
	must(e.T, err)
	equal(e.T, name, got, string(data))
}

func TestWhatIsStored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := fakes["SimpleClientset"](t)
		a, b := e.peer("node-a").lock(leaselock.WithReason("upgrade")), e.peer("node-b").lock()
		held := e.acquire(e.Context(), a)
		waiter := e.start(e.Context(), b)
		synctest.Wait()
		e.stores("format-2/lock")
		must(t, a.Release(held))
		must(t, b.Release(e.granted(waiter)))
		e.stores("format-2/free")
		e.peer("a").claim("machine-0", leaselock.WithoutExpiry())
		e.stores("format-2/claim")

		// A holder hands over only to a waiter that it has seen. Here that one has died, so the hand-over stands.
		handed := e.at("handed")
		first := handed.peer("node-a").lock()
		held = e.acquire(e.Context(), first)
		handed.edit(func(l *coordinationv1.Lease) {
			l.Annotations["leaselock/queue-07"] = "946684800000000 node-b_0123456789abcdef 946684800000000 30 0"
		})
		must(t, first.Renew(held))
		must(t, first.Release(held))
		handed.stores("format-2/handed")

		shares := e.at("shares")
		e.acquire(e.Context(), shares.peer("node-a").reader(leaselock.WithReason("backup")))
		shares.peer("a").claim("machine-0", anHour, leaselock.WithLimit(2))
		shares.stores("format-2/shares")

		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-a", UID: "uid-a"}}
		asNode := leaselock.WithHolderObject(node, scheme.Scheme,
			controllerfake.NewClientBuilder().WithObjects(node).Build())
		e.at("data").peer("a").claim("node-a", anHour, asNode, data("v"))
		e.at("data").stores("format-3/data")
		e.at("data-share").peer("a").claim("node-a", anHour, asNode, data("v"), leaselock.WithLimit(3))
		e.at("data-share").stores("format-3/data-share")

		r, err := e.peer("a").NewRegistry("my-type")
		must(t, err)
		must(t, r.Register(e.Context(), "default", "the-name", app1))
		e.at(theNameLease).stores("format-1/name")
		must(t, r.TryLock(e.Context(), "default", "the-name"))
		e.at(theNameLease).stores("format-1/name-locked")

		l, err := leaselock.NewLabelLease("east", anHour)
		must(t, err)
		labels := map[string]string{}
		_, err = l.SoftObtain(labels)
		must(t, err)
		equal(t, "labels", fmt.Sprint(labels), "map[leaselock-expiry:946688400 leaselock-holder:east]")

		// A Lock takes over from a dead holder, and the waiter behind it has its entry dropped once.
		over := e.at("overtaken")
		over.peer("a").claim("dead", leaselock.WithTTL(time.Second))
		e.acquire(e.Context(), over.peer("node-a").lock())
		e.start(e.Context(), over.peer("node-b").lock())
		synctest.Wait()
		over.edit(func(l *coordinationv1.Lease) {
			maps.DeleteFunc(l.Annotations, func(key, _ string) bool { return slotNumbers.MatchString(key) })
		})
		synctest.Wait()
		over.stores("format-3/overtaken")
	})
}

func TestWhatWasStoredIsRead(t *testing.T) {
	conformance(t, func(e *env) {
		for name, want := range map[string]string{
			"format-1/lock": "node-a [node-b]", "format-1/free": " []", "format-1/claim": "machine-0 []",
			"format-1/name": "none []", "format-1/name-locked": "locked []",
			"format-2/lock": "node-a [node-b]upgrade", "format-2/free": " []", "format-2/claim": "machine-0 []",
			"format-2/handed": "node-b []", "format-2/shares": "leaselock-shares [] node-a:0/64:backup machine-0:1/2:",
			"format-3/data": "node-a []v", "format-3/data-share": "leaselock-shares [] node-a:0/3:v",
			"format-3/overtaken": "node-a [node-b]",
		} {
			lease := &coordinationv1.Lease{}
			must(e.T, json.Unmarshal([]byte(golden(e.T, name+".json")), lease))
			lease.Namespace = e.key.Namespace
			_, err := e.admin.Create(e.Context(), lease, metav1.CreateOptions{})
			must(e.T, err)
			a := e.at(lease.Name).peer("a")
			s := a.inspect()
			got, blocker := fmt.Sprint(s.Holder, " ", s.Waiters, s.Reason+s.Data["k"]), s.Holder
			for _, share := range s.Shares {
				got, blocker = got+fmt.Sprintf(" %s:%d/%d:%s", share.Holder, share.Slot, share.Limit,
					share.Reason+share.Data["k"]), s.Shares[0].Holder
			}
			equal(e.T, name, got, want)
			// Shares go by their own times, which to a server are long past.
			if blocker != "" && (len(s.Shares) == 0 || e.plane == nil) {
				e.busy(a.lock(), blocker)
			}
			if lease.Name == theNameLease {
				r, err := a.NewRegistry("my-type")
				must(e.T, err)
				owner, err := r.Owner(e.Context(), e.key.Namespace, "the-name")
				must(e.T, err)
				equal(e.T, "owner", owner, app1)
			}
			a.e.remove()
		}
	})
}

func TestSafeNameIsStoredFormat(t *testing.T) {
	var names []string
	for _, parts := range [][]string{{}, {"Router-A"}, {"a", "b"}, {"池"}, {strings.Repeat("long/", 60)}} {
		names = append(names, leaselock.SafeName(parts...))
	}
	equal(t, "names", strings.Join(names, "\n"), golden(t, "format-1/safe-names.txt"))
}

func TestFieldManagersAreStoredFormat(t *testing.T) {
	onServers(t, func(e *env) {
		e.blocked()
		e.start(e.within(time.Minute), e.peer("b").lock())
		e.queued("b")
		managers := map[string]bool{}
		for _, entry := range e.lease().ManagedFields {
			managers[entry.Manager] = true
		}
		equal(e.T, "managers", fmt.Sprint(managers), "map[leaselock:true leaselock-queue:true]")
	})
}
