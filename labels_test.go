package leaselock_test

import (
	"errors"
	"maps"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock"
)

const holderLabel, expiryLabel = "cnrm-lease-holder-id", "cnrm-lease-expiration"

// connectorLease has Config Connector's keys and durations.
func connectorLease(tb testing.TB, holder string) *leaselock.LabelLease {
	tb.Helper()
	l, err := leaselock.NewLabelLease(holder, leaselock.WithLabelKeys(holderLabel, expiryLabel),
		leaselock.WithTTL(40*time.Minute), leaselock.WithRenewBelow(20*time.Minute))
	must(tb, err)
	return l
}

func unixIn(d time.Duration) string { return strconv.FormatInt(time.Now().Add(d).Unix(), 10) }

func TestSoftLeasesOverTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b, labels := connectorLease(t, "a"), connectorLease(t, "b"), map[string]string{"team": "x"}
		obtain := func(l *leaselock.LabelLease, wantChange bool, holder string, left time.Duration) {
			t.Helper()
			changed, err := l.SoftObtain(labels)
			must(t, err)
			equal(t, "changed", changed, wantChange)
			if want := (map[string]string{"team": "x", holderLabel: holder, expiryLabel: unixIn(left)}); !maps.Equal(
				labels, want) {
				t.Fatalf("labels = %v, want %v", labels, want)
			}
		}
		obtain(a, true, "a", 40*time.Minute)
		time.Sleep(19 * time.Minute)
		obtain(a, false, "a", 21*time.Minute)
		time.Sleep(2 * time.Minute)
		obtain(a, true, "a", 40*time.Minute)
		holder, expires := b.Holder(labels)
		equal(t, "holder", holder, "a")
		equal(t, "time left", time.Until(expires), 40*time.Minute)

		time.Sleep(40 * time.Minute)
		wantErr(t, a.SoftRelease(labels), leaselock.ErrNotHeld)
		obtain(b, true, "b", 40*time.Minute)
		holderKey, expiryKey := b.Keys()
		equal(t, "keys", holderKey+" "+expiryKey, holderLabel+" "+expiryLabel)
	})
}

// onObjects runs test with the labels of a ConfigMap, on a real server and on controller-runtime's fake.
func onObjects(t *testing.T, test func(e *env, store leaselock.LabelStore, stored func() map[string]string)) {
	t.Helper()
	for name, newEnv := range map[string]func(*testing.T) *env{"server": onServer, "fake": fakes["ControllerFake"]} {
		t.Run(name, func(t *testing.T) {
			e := newEnv(t)
			obj := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: e.key.Namespace, Name: "bucket"}}
			store, err := leaselock.ObjectLabels(e.ctrl, obj)
			must(t, err)
			_, err = connectorLease(t, "a").Obtain(e.Context(), store)
			wantAPI(t, err, apierrors.IsNotFound)
			must(t, e.ctrl.Create(e.Context(), obj))
			test(e, store, func() map[string]string {
				must(t, e.ctrl.Get(e.Context(), client.ObjectKeyFromObject(obj), obj))
				return obj.Labels
			})
		})
	}
}

func TestSavedLeases(t *testing.T) {
	onObjects(t, func(e *env, store leaselock.LabelStore, stored func() map[string]string) {
		ctx, a, b := e.Context(), connectorLease(e, "a"), connectorLease(e, "b")
		wantErr(e.T, a.Release(ctx, store), leaselock.ErrNotHeld)
		for range 2 {
			expires, err := a.Obtain(ctx, store)
			must(e.T, err)
			between(e.T, "time left", time.Until(expires), 39*time.Minute, 41*time.Minute)
		}
		_, err := b.Obtain(ctx, store)
		wantHeld(e.T, err, "a")
		wantHeld(e.T, b.Release(ctx, store), "a")

		must(e.T, a.Release(ctx, store))
		if left := stored(); len(left) != 1 || left[expiryLabel] == "" {
			e.Fatalf("labels = %v, want only the expiry", left)
		}
		// Much time is left on that expiry, and still the next holder must write its name.
		_, err = b.Obtain(ctx, store)
		must(e.T, err)
		equal(e.T, "holder", stored()[holderLabel], "b")
		_, err = a.Obtain(ctx, store)
		wantHeld(e.T, err, "b")
	})
}

func TestSavedLeasesByStoredExpiry(t *testing.T) {
	onObjects(t, func(e *env, store leaselock.LabelStore, stored func() map[string]string) {
		a := connectorLease(e, "a")
		save := func(holder, expiry string) {
			_, version, err := store.Labels(e.Context())
			must(e.T, err)
			swapped, err := store.SwapLabels(e.Context(), version, map[string]string{
				"team": "x", holderLabel: holder, expiryLabel: expiry,
			})
			must(e.T, err)
			equal(e.T, "swapped", swapped, true)
		}
		for _, expired := range []string{"", "soon", unixIn(-time.Second)} {
			save("a", expired)
			wantErr(e.T, a.Release(e.Context(), store), leaselock.ErrNotHeld)
			save("b", expired)
			_, err := a.Obtain(e.Context(), store)
			must(e.T, err)
			equal(e.T, "labels", stored()["team"]+stored()[holderLabel], "xa")
		}
		for left, renewed := range map[time.Duration]bool{25 * time.Minute: false, 15 * time.Minute: true} {
			expiry := unixIn(left)
			save("a", expiry)
			_, err := a.Obtain(e.Context(), store)
			must(e.T, err)
			equal(e.T, "renewed", stored()[expiryLabel] != expiry, renewed)
		}
	})
}

func TestTheLastWriterDoesNotWin(t *testing.T) {
	onObjects(t, func(e *env, store leaselock.LabelStore, _ func() map[string]string) {
		var winners atomic.Int32
		together(30, func(i int) {
			if _, err := connectorLease(e, strconv.Itoa(i)).Obtain(e.Context(), store); err == nil {
				winners.Add(1)
			} else if !errors.Is(err, leaselock.ErrHeld) {
				e.Error(err)
			}
		})
		equal(e.T, "winners", winners.Load(), 1)
	})
}

func TestBadLabelLeases(t *testing.T) {
	for _, holder := range []string{"", "a b", "a/b", "-a", strings.Repeat("a", 64)} {
		_, err := leaselock.NewLabelLease(holder, anHour)
		wantAPI(t, err, isInvalid, "no label value")
	}
	for says, opts := range map[string][]leaselock.Option{
		"pass WithTTL":    nil,
		"exceeds the TTL": {anHour, leaselock.WithRenewBelow(2 * time.Hour)},
		"both keys":       {anHour, leaselock.WithLabelKeys("k", "k")},
		"a b":             {anHour, leaselock.WithLabelKeys("k", "a b")},
		"does not apply":  {leaselock.WithoutExpiry()},
	} {
		_, err := leaselock.NewLabelLease("a", opts...)
		wantAPI(t, err, isInvalid, says)
	}
	a := connectorLease(t, "a")
	_, err := a.SoftObtain(nil)
	wantAPI(t, err, isInvalid, "nil")
	wantAPI(t, a.Release(t.Context(), nil), isInvalid, "nil")
	_, err = leaselock.ObjectLabels(nil, &corev1.ConfigMap{})
	wantAPI(t, err, isInvalid, "client")
}

func FuzzLabelLease(f *testing.F) {
	for _, expiry := range []string{
		"", "0", "-1", "9223372036854775807", "-9223372036854775808", "1e9", unixIn(time.Hour),
	} {
		f.Add("a", expiry)
		f.Add("other", expiry)
	}
	f.Fuzz(func(t *testing.T, holder, expiry string) {
		a, b := connectorLease(t, "a"), connectorLease(t, "b")
		labels := map[string]string{holderLabel: holder, expiryLabel: expiry}
		before := maps.Clone(labels)
		changed, err := a.SoftObtain(labels)
		equal(t, "changed", changed, !maps.Equal(labels, before))
		if err != nil {
			wantHeld(t, err, holder)
			equal(t, "changed", changed, false)
			return
		}
		_, err = b.SoftObtain(labels)
		wantHeld(t, err, "a")
		must(t, a.SoftRelease(labels))
		_, err = b.SoftObtain(labels)
		must(t, err)
	})
}
