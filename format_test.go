package leaselock_test

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/leaselock/leaselock"
)

// The files in testdata/format-1 are what released versions have stored. Never change them: a new format
// gets a folder of its own, and these must still be read.

func golden(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile("testdata/format-1/" + name)
	must(t, err)
	return strings.TrimSpace(string(data))
}

var nonces, slotNumbers = regexp.MustCompile(`([_:])[0-9a-f]{16}"`), regexp.MustCompile(`queue-\d\d`)

// stores compares the stored Lease with a golden file, but for what is random.
func (e *env) stores(name string) {
	e.Helper()
	data, err := json.MarshalIndent(e.lease(), "", "  ")
	must(e.T, err)
	got := slotNumbers.ReplaceAllString(nonces.ReplaceAllString(string(data), `${1}0123456789abcdef"`), "queue-07")
	want := &coordinationv1.Lease{}
	must(e.T, json.Unmarshal([]byte(golden(e.T, name+".json")), want))
	data, err = json.MarshalIndent(want, "", "  ")
	must(e.T, err)
	equal(e.T, name, got, string(data))
}

func TestWhatIsStored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := fakes["SimpleClientset"](t)
		a, b := e.peer("node-a").lock(), e.peer("node-b").lock()
		held := e.acquire(e.Context(), a)
		waiter := e.start(e.Context(), b)
		synctest.Wait()
		e.stores("lock")
		must(t, a.Release(held))
		must(t, b.Release(e.granted(waiter)))
		e.stores("free")
		e.peer("a").claim("machine-0", leaselock.WithoutExpiry())
		e.stores("claim")

		r, err := e.peer("a").NewRegistry("my-type")
		must(t, err)
		must(t, r.Register(e.Context(), "default", "the-name", app1))
		e.at(theNameLease).stores("name")
		must(t, r.TryLock(e.Context(), "default", "the-name"))
		e.at(theNameLease).stores("name-locked")

		l, err := leaselock.NewLabelLease("east", anHour)
		must(t, err)
		labels := map[string]string{}
		_, err = l.SoftObtain(labels)
		must(t, err)
		equal(t, "labels", fmt.Sprint(labels), "map[leaselock-expiry:946688400 leaselock-holder:east]")
	})
}

func TestWhatWasStoredIsRead(t *testing.T) {
	everywhere(t, func(e *env) {
		for name, want := range map[string]string{
			"lock": "node-a [node-b]", "free": " []", "claim": "machine-0 []", "name": "none []", "name-locked": "locked []",
		} {
			lease := &coordinationv1.Lease{}
			must(e.T, json.Unmarshal([]byte(golden(e.T, name+".json")), lease))
			lease.Namespace = e.key.Namespace
			_, err := e.admin.Create(e.Context(), lease, metav1.CreateOptions{})
			must(e.T, err)
			a := e.at(lease.Name).peer("a")
			s := a.inspect()
			equal(e.T, name, fmt.Sprint(s.Holder, " ", s.Waiters), want)
			if s.Holder != "" {
				e.busy(a.lock(), s.Holder)
			}
			if lease.Name == theNameLease {
				r, err := a.NewRegistry("my-type")
				must(e.T, err)
				owner, err := r.Owner(e.Context(), e.key.Namespace, "the-name")
				equal(e.T, "owner", err == nil && owner == app1, true)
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
	equal(t, "names", strings.Join(names, "\n"), golden(t, "safe-names.txt"))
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
