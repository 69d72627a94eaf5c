package testenv

import (
	"context"
	"flag"
	"sync"
	"testing"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

var shared struct {
	once  sync.Once
	plane *Plane
	err   error
}

// Main is the TestMain of a package that calls Shared.
func Main(m *testing.M) {
	m.Run()
	if shared.plane != nil {
		shared.plane.Stop()
	}
}

// RunMoreAtOnce is for a TestMain whose tests mostly sleep, so that more can run at once than there are cores.
func RunMoreAtOnce() {
	if err := flag.Set("test.parallel", "12"); err != nil {
		panic(err)
	}
}

// NeedServer leaves the test out of a -short run.
func NeedServer(tb testing.TB) {
	tb.Helper()
	if testing.Short() {
		tb.Skip("-short runs the tests on fakes alone")
	}
}

// Shared returns the package's Plane, and starts it on first use. If it cannot start, the test fails.
func Shared(tb testing.TB) *Plane {
	tb.Helper()
	NeedServer(tb)
	shared.once.Do(func() { shared.plane, shared.err = Start(context.Background()) })
	if shared.err != nil {
		tb.Fatal(shared.err)
	}
	return shared.plane
}

// Clientset returns an administrator's clientset.
func (p *Plane) Clientset() kubernetes.Interface { return kubernetes.NewForConfigOrDie(p.Config()) }

// Namespace creates a namespace for one test.
func (p *Plane) Namespace(tb testing.TB) string {
	tb.Helper()
	ns := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "test-" + rand.String(10)}}
	if _, err := p.Clientset().CoreV1().Namespaces().Create(tb.Context(), ns, metav1.CreateOptions{}); err != nil {
		tb.Fatal(err)
	}
	return ns.Name
}

// LeaseRule grants verbs on Leases.
func LeaseRule(verbs ...string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{APIGroups: []string{"coordination.k8s.io"}, Resources: []string{"leases"}, Verbs: verbs}
}

// User returns the config of a new service account that has exactly these rules, in one namespace.
func (p *Plane) User(tb testing.TB, namespace string, rules ...rbacv1.PolicyRule) *rest.Config {
	tb.Helper()
	return p.NamedUser(tb, "system:serviceaccount:"+namespace+":"+rand.String(10), namespace, rules...)
}

// NamedUser is User for a user with a given name.
func (p *Plane) NamedUser(tb testing.TB, name, namespace string, rules ...rbacv1.PolicyRule) *rest.Config {
	tb.Helper()
	admin, meta := p.Clientset(), metav1.ObjectMeta{Name: "user-" + rand.String(10)}
	rbac := admin.RbacV1()
	_, err := rbac.Roles(namespace).Create(tb.Context(), &rbacv1.Role{ObjectMeta: meta, Rules: rules},
		metav1.CreateOptions{})
	if err != nil {
		tb.Fatal(err)
	}
	_, err = rbac.RoleBindings(namespace).Create(tb.Context(), &rbacv1.RoleBinding{
		ObjectMeta: meta,
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: name}},
		RoleRef:    rbacv1.RoleRef{Kind: "Role", Name: meta.Name},
	}, metav1.CreateOptions{})
	if err != nil {
		tb.Fatal(err)
	}
	review := &authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{
		User: name,
		ResourceAttributes: &authorizationv1.ResourceAttributes{
			Namespace: namespace, Group: rules[0].APIGroups[0], Resource: rules[0].Resources[0],
			Verb: rules[0].Verbs[0],
		},
	}}
	Eventually(tb, "the role to take effect", func() bool {
		got, err := admin.AuthorizationV1().SubjectAccessReviews().Create(tb.Context(), review, metav1.CreateOptions{})
		return err == nil && got.Status.Allowed
	})
	cfg := p.Config()
	cfg.Impersonate.UserName = name
	return cfg
}

// Eventually waits until done reports true, and fails the test after 30 s.
func Eventually(tb testing.TB, what string, done func() bool) {
	tb.Helper()
	for start := time.Now(); !done(); time.Sleep(pollInterval) {
		if time.Since(start) > 30*time.Second {
			tb.Fatalf("gave up waiting for %s", what)
		}
	}
}
