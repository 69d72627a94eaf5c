package leaselock_test

import (
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// documentedVerbs reads the table in docs/rbac.md.
func documentedVerbs(t *testing.T) map[string][]string {
	t.Helper()
	page, err := os.ReadFile("docs/rbac.md")
	must(t, err)
	verbs := map[string][]string{}
	for _, row := range regexp.MustCompile("(?m)^\\| (.+?) \\| `([a-z, ]+)`").FindAllStringSubmatch(string(page), -1) {
		verbs[row[1]] = strings.Split(row[2], ", ")
	}
	return verbs
}

const labelFeature = "Label leases through ObjectLabels"

func waitAndRelease(e *env, user *peer, opts ...leaselock.Option) {
	e.contend(&section{}, 1, user.lockOn("new", opts...))
	release, l := e.blocked(), user.lock(opts...)
	waiter := e.start(e.Context(), l)
	e.queued("user")
	e.waiting(waiter)
	release()
	must(e.T, l.Renew(e.granted(waiter)))
	must(e.T, l.Release(waiter.held))
}

var features = map[string]func(e *env, user *peer){
	"Lock":                      func(e *env, user *peer) { waitAndRelease(e, user) },
	"Lock whose waiters poll":   func(e *env, user *peer) { waitAndRelease(e, user) },
	"Lock, WithDeleteOnRelease": func(e *env, user *peer) { waitAndRelease(e, user, leaselock.WithDeleteOnRelease()) },
	"Semaphore, read lock": func(e *env, user *peer) {
		must(e.T, leaselock.Do(e.Context(), e.at("new").peerSharing(user).reader(), nothing))
		release, waiter := e.blocked(), e.start(e.Context(), user.semaphore(2))
		e.queued("user")
		e.waiting(waiter)
		release()
		e.granted(waiter)
	},
	"Claim, Extend, Unclaim": func(e *env, user *peer) {
		user.claim("a", anHour, leaselock.WithOwnerReference(metav1.OwnerReference{
			APIVersion: "v1", Kind: "Node", Name: "n", UID: "1",
		}))
		must(e.T, user.extend("a", anHour))
		must(e.T, user.unclaim("a"))
	},
	"Claims, WithDeleteOnRelease": func(e *env, user *peer) {
		user.claim("a", anHour)
		must(e.T, user.unclaim("a", leaselock.WithDeleteOnRelease()))
	},
	"Inspect": func(_ *env, user *peer) { user.inspect() },
	"ForceRelease": func(e *env, user *peer) {
		e.peer("a").claim("a", anHour)
		must(e.T, user.ForceRelease(e.Context(), user.inspect()))
	},
	"Registry": func(e *env, user *peer) {
		r := user.names()
		must(e.T, r.Register(e.Context(), "", "a", app1))
		wantAPI(e.T, r.Register(e.Context(), "", "a", app1), apierrors.IsAlreadyExists)
		must(e.T, r.TryLock(e.Context(), "", "a"))
		must(e.T, r.Unlock(e.Context(), "", "a"))
		must(e.T, r.Rename(e.Context(), "", "a", "b", app1))
		must(e.T, r.Deregister(e.Context(), "", "b", app1))
	},
	"List": func(e *env, user *peer) { equal(e.T, "Leases", user.list(nil), "") },
	"Prune": func(e *env, user *peer) {
		e.blocked()()
		user.tap.Once("delete", func(c testenv.Call) (*http.Response, error) {
			e.edit(func(l *coordinationv1.Lease) { l.Labels["touched"] = "yes" }) // So it must read again.
			return c.Send()
		})
		equal(e.T, "pruned", user.prune(nil, 0), 1)
	},
}

func TestEachFeatureNeedsExactlyItsDocumentedVerbs(t *testing.T) {
	t.Parallel()
	documented := documentedVerbs(t)
	equal(t, "rows in docs/rbac.md", len(documented), len(features)+3) // Three need verbs on other resources.
	for name, use := range features {
		t.Run(name, func(t *testing.T) {
			e := onServer(t)
			verbs := documented[name]
			user := e.peerAs(e.plane.User(t, e.key.Namespace, testenv.LeaseRule(verbs...)), "user")
			use(e, user)
			for _, verb := range verbs {
				above(t, "uses of "+verb, user.tap.Count(verb), 0)
			}
			others := slices.DeleteFunc([]string{"get", "list", "create", "update", "patch", "delete"},
				func(v string) bool { return slices.Contains(verbs, v) })
			equal(t, "requests with other verbs", user.tap.Count(others...), 0)
		})
	}
	t.Run(labelFeature, func(t *testing.T) {
		e := onServer(t)
		obj := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: e.key.Namespace, Name: "bucket"}}
		must(t, e.ctrl.Create(e.Context(), obj))
		rule := rbacv1.PolicyRule{
			APIGroups: []string{""}, Resources: []string{"configmaps"}, Verbs: documented[labelFeature],
		}
		c, err := client.New(e.plane.User(t, e.key.Namespace, rule), client.Options{})
		must(t, err)
		store, err := leaselock.ObjectLabels(c, obj)
		must(t, err)
		expires, err := connectorLease(t, "a").Obtain(e.Context(), store)
		must(t, err)
		equal(t, "live", expires.After(time.Now()), true)
		must(t, connectorLease(t, "a").Release(e.Context(), store))
	})
}

func TestTheDocumentedFlowSchemaCoversRenewals(t *testing.T) {
	e := onServer(t)
	page, err := os.ReadFile("docs/operating.md")
	must(t, err)
	var schema flowcontrolv1.FlowSchema
	must(t, yaml.UnmarshalStrict(
		regexp.MustCompile("(?s)```yaml\n(apiVersion: flowcontrol.*?)```").FindSubmatch(page)[1], &schema))
	var level flowcontrolv1.PriorityLevelConfiguration
	must(t, e.ctrl.Get(e.Context(), client.ObjectKey{Name: "leader-election"}, &level))

	account := schema.Spec.Rules[0].Subjects[0].ServiceAccount
	name := "system:serviceaccount:" + account.Namespace + ":" + account.Name
	a := e.peerAs(e.plane.NamedUser(t, name, e.key.Namespace, testenv.LeaseRule("get", "create", "patch")), "a")
	l := a.lock(anHour)
	held := e.acquire(e.Context(), l)
	var onLevel atomic.Bool
	a.tap.Set(func(c testenv.Call) (*http.Response, error) {
		resp, err := c.Send()
		onLevel.Store(err == nil &&
			resp.Header.Get(flowcontrolv1.ResponseHeaderMatchedPriorityLevelConfigurationUID) == string(level.UID))
		return resp, err
	})
	renewsOnLevel := func() bool {
		must(t, l.Renew(held))
		return onLevel.Load()
	}
	equal(t, "it is on that level without the FlowSchema", renewsOnLevel(), false)
	must(t, e.ctrl.Create(e.Context(), &schema))
	testenv.Eventually(t, "renewals to be on the leader-election level", renewsOnLevel)
}
